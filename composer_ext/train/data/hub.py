"""`hf_name`: whatever the `datasets` library can load, from the Hub or from disk."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from composer_ext.errors import ComposerExtError, first_line
from composer_ext.train.config.data import StreamConfig
from composer_ext.train.data.corpus import Corpus, digest, file_corpus
from composer_ext.train.data.rows import Row, from_hf_extra, kind_of, table_rows, wanted_columns

# Keywords that choose the files or say how to fetch them, and leave their rows as they are.
_PLAIN_KEYWORDS = {"name", "data_files", "data_dir", "cache_dir", "revision", "token"}
_BATCH_ROWS = 256


def hub_corpus(stream: StreamConfig, train: bool, start_only: bool = False) -> Corpus:
    """Nothing is downloaded until the rows are read. With `start_only`, only as far as they are read."""
    path, keywords = str(stream.hf_name), dict(stream.hf_kwargs or {})
    datasets = from_hf_extra("datasets", path)
    if path.startswith("~"):
        path = str(Path(path).expanduser())
    keywords.pop("trust_remote_code", None)  # The settings allow only false, which is the library's default.
    for_loading = inspect.signature(datasets.load_dataset).parameters.keys()
    only_for_loading = for_loading - inspect.signature(datasets.load_dataset_builder).parameters.keys()
    for_builder = {key: value for key, value in keywords.items() if key not in only_for_loading}
    with _explained(path):
        builder = datasets.load_dataset_builder(path, **for_builder)
    files_of = {str(name): files for name, files in (builder.config.data_files or {}).items()}
    split = stream.split or ("train" if train else "")
    named = re.sub(r"\[.*?\]|\s", "", split).split("+")
    if not split or (files_of and {*named} - {*files_of, "all"}):
        raise ComposerExtError(
            f"There is no split `{split}` in {path}." if split else f"The eval loader names no split of {path}.",
            f"It has {', '.join(files_of or builder.info.splits or ())}.",
            "Set the dataset's `split` to one of these, or to a slice such as `train[:1%]`.",
            id="split-missing",
        )
    files = [Path(file) for file in files_of.get(split, ())]
    which = [str(keywords[key]) for key in ("name", "data_dir", "data_files") if isinstance(keywords.get(key), str)]
    name = f"{path} ({', '.join([*which, f'split {split}'])})"
    as_stored = builder.name in ("json", "parquet", "arrow") and for_builder.keys() <= _PLAIN_KEYWORDS
    if as_stored and files and all(kind_of(file) not in ("", ".txt") and file.is_file() for file in files):
        return file_corpus(name, files)  # That way a bad row gets its line, and there is no second copy on disk.

    def rows(columns: Collection[str]) -> Iterator[Row]:
        with _explained(name):
            if start_only:
                for number, values in enumerate(builder.as_streaming_dataset(named[0]), start=1):
                    yield from table_rows(name, (), [{key: [value] for key, value in values.items()}], number)
                return
            dataset = datasets.load_dataset(path, split=split, **keywords)
            wanted = dataset.select_columns(wanted_columns(dataset.column_names, columns))
            yield from table_rows(name, dataset.column_names, wanted.iter(_BATCH_ROWS))

    settings = digest(repr(sorted((key, value) for key, value in keywords.items() if key != "token")))
    # The library names its own cache for the revision on the Hub, or for the files' times.
    return Corpus(name, [rows], [f"{name} {settings}"], digest(builder.cache_dir))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client, each file system and each format have exceptions of their own.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ComposerExtError(
            f"The `datasets` library can't load {name}.",
            first_line(cause),
            "Check the dataset's hf_name, hf_kwargs and `split`. A file or a glob of your own goes in `local`.",
            id="dataset-load",
        ) from None
