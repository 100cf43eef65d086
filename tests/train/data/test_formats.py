"""Parquet, Arrow, JSON, compressed files, globs and the `datasets` library, for both loaders."""

import gzip
import json
import sys

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from composer_ext.cli.trials import sample_data
from composer_ext.core.validation import validate
from composer_ext.train.config.data import LoaderConfig
from composer_ext.train.data import processes, rows, tokens
from composer_ext.train.preflight.paths import path_faults
from tests.expect import raises, warns
from tests.train.data.chats import GEMMA, chat, finetuning, marked, save_chat_tokenizer, write_rows
from tests.train.data.loaders import PROSE, all_ids, loader, save_tokenizer, write_jsonl
from tests.train.small import small

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")

ROWS = [
    {"text": "Zoë", "body": "a", "prompt": "b", "response": "c"},
    {"text": "x\ny", "body": "d", "prompt": "e", "response": "f"},
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def arrow_with(open_writer):
    def write(path, records):
        table = pyarrow.Table.from_pylist(records)
        with open_writer(path, table.schema) as writer:
            writer.write_table(table, 1)

    return write


def in_two_parts(compress):
    """As files joined with `cat` are."""
    return lambda path, records: path.write_bytes(compress(lines(records[:1])) + compress(lines(records[1:])))


WRITERS = {
    "a.parquet": arrow_with(pyarrow.parquet.ParquetWriter),
    "stream.arrow": arrow_with(pyarrow.ipc.new_stream),
    "file.arrow": arrow_with(pyarrow.ipc.new_file),
    "list.json": lambda path, records: path.write_text(json.dumps(records, indent=1), encoding="utf-8-sig"),
    "lines.json": write_rows,
    "a.json.gz": in_two_parts(gzip.compress),
    "a.JSONL.ZST": in_two_parts(zstandard.compress),
}


@pytest.fixture(autouse=True)
def _offline(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # It would report each load to a server.
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def text_of(local=None, **settings):
    return bytes(all_ids(local, **settings)).decode()


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same(tmp_path, name):
    WRITERS[name](tmp_path / name, ROWS)
    assert text_of(tmp_path / name) == text_of(tmp_path) == "Zoë\0x\ny\0"
    assert text_of(tmp_path / name, column="body") == "a\0d\0"
    assert marked(finetuning(tmp_path)) == ["b[c\0]", "e[f\0]"]


@pytest.mark.parametrize("name", WRITERS)
def test_a_bad_row_gets_its_place_and_a_cut_file_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, [{"text": "a"}, {"text": None}])
    place = "line 5 (row 2)" if name == "list.json" else "line 2" if "json" in name.lower() else "row 2"
    with raises("row-without-text", naming=f"{name}, {place}:"):
        loader(path)
    with raises("row-without-text", naming="['text']"):
        loader(path, column="body")
    WRITERS[name](path, ROWS)
    path.write_bytes(path.read_bytes()[:-12])
    with raises("row-not-json" if name.endswith(".json") else "data-unreadable", naming=name):
        loader(path)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.text('é,]"\n ')), max_size=5), st.sampled_from([None, 2]))
def test_a_json_list_is_read_in_pieces_as_it_would_be_whole(tmp_path_factory, records, indent):
    path = tmp_path_factory.getbasetemp() / "list.json"
    path.write_text(json.dumps(records, indent=indent, ensure_ascii=False), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_READ_CHARACTERS", 3)
        assert [row.values for row in rows.read_rows(path, (), lambda _: None)] == records


@pytest.mark.parametrize("rest", ['\n{"text": "b"}]', ',\n{"text": b}]', ']\n[{"text": "b"}]', ",\n"])
def test_a_broken_json_list(tmp_path, rest):
    (tmp_path / "a.json").write_text('[{"text": "a"}' + rest)
    with raises("row-not-json", naming="line 2"):
        loader(tmp_path / "a.json")


def test_messages_in_a_table_lose_the_keys_that_arrow_fills_in(tmp_path):
    template = "{% for m in messages %}{{ m.tool_calls | tojson if 'tool_calls' in m else m.content }}</s>{% endfor %}"
    folder = save_chat_tokenizer(tmp_path / "tokenizer", template)
    calls = [{"messages": [*chat("?")["messages"], {"role": "assistant", "tool_calls": [{key: 1}]}]} for key in "ab"]
    WRITERS["a.parquet"](tmp_path / "a.parquet", calls)
    datasets.Dataset.from_json(str(write_rows(tmp_path / "a.jsonl", calls))).to_parquet(tmp_path / "b.parquet")
    expected = ['?</s>[[{"a": 1}]</s>]', '?</s>[[{"b": 1}]</s>]']
    assert marked(finetuning(tmp_path / "*.parquet", tokenizer=folder), folder) == expected * 2


def test_globs(tmp_path):
    (tmp_path / "x").mkdir()
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"b"))
    for name in ("a.txt", "x/c.txt", "[a].txt"):
        (tmp_path / name).write_text(name)
    assert text_of(tmp_path / "**" / "?.txt*") == "a.txt\0b\0x/c.txt\0"
    assert text_of(tmp_path / "[a].txt") == "[a].txt\0"
    with raises("data-missing", naming="*.parquet"):
        loader(tmp_path / "*.parquet")
    assert [bool(path_faults(small(f"variables.data_local={tmp_path}/*.{kind}"))) for kind in ("txt", "x")] == [0, 1]


def test_the_folders_that_the_hub_and_datasets_write(tmp_path):
    """In Hugging Face's cache, each file is a link to one with no suffix."""
    (snapshot := tmp_path / "snapshot" / "data").mkdir(parents=True)
    for split in ("train", "validation"):
        WRITERS["a.parquet"](tmp_path / split, [{"text": split}])
        (snapshot / f"{split}-00000-of-00001.parquet").symlink_to(tmp_path / split)
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "validation")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"text": "mapped"})
    for local in (snapshot.parent, snapshot / "*", tmp_path / "saved"):
        assert (text_of(local, split="train"), text_of(local, split="val")) == ("train\0", "validation\0")


def test_a_folder_that_the_first_release_read_keeps_its_files(tmp_path):
    write_jsonl(tmp_path / "train-1.jsonl", ["one"])
    for name in ("train-2", "val"):
        WRITERS["a.parquet"](tmp_path / f"{name}.parquet", [{"text": name}])
    with warns("files-unused", naming="train-2.parquet"):
        assert text_of(tmp_path, split="train") == "one\0"
    assert (text_of(tmp_path / "*", split="train"), text_of(tmp_path, split="val")) == ("one\0train-2\0", "val\0")


def test_hf_name_with_files_keeps_the_lines(tmp_path):
    folder = save_chat_tokenizer(tmp_path / "tokenizer", GEMMA)
    (tmp_path / "set").mkdir()
    path = write_rows(tmp_path / "set" / "train.jsonl", [chat("a", "b")])
    by_files = {"hf_name": "json", "hf_kwargs": {"data_files": str(path), "keep_in_memory": True}, "split": "train"}
    for settings in (by_files, {"hf_name": str(path.parent)}):
        assert marked(finetuning(tokenizer=folder, **settings), folder) == marked(
            finetuning(path, tokenizer=folder), folder
        )
    with raises("row-not-example", naming=f"{write_rows(path, [chat('a', 'b'), {}])}, line 2"):
        finetuning(tokenizer=folder, **by_files)
    with raises("split-missing", naming="It has train"):
        finetuning(hf_name=str(path.parent), split="val")
    with raises("dataset-load", naming="absent"):
        finetuning(hf_name="json", hf_kwargs={"data_files": str(tmp_path / "absent.jsonl")})


def test_hf_name_with_what_only_the_library_reads(tmp_path):
    (path := tmp_path / "a.csv").write_text("q,text\na,b\nc,d\ne,\n")
    settings = {"hf_name": "csv", "hf_kwargs": {"data_files": str(path)}}
    assert text_of(**settings, split="train[:2]") == "b\0d\0"
    assert marked(finetuning(**settings, split="train[1:2]", preprocessing_fn={"prompt": "q", "response": "text"})) == [
        "c[d\0]"
    ]
    with raises("row-without-text", naming="row 3"):
        loader(**settings)
    path.write_text("text\nchanged\nfile\n")
    assert text_of(**settings, split="train[:2]") == "changed\0file\0"

    config = validate(LoaderConfig, {"dataset": settings | {"split": "train[:2]"}})
    rehearsed = sample_data.sampled_text(config.dataset.sources[0], config, True, tmp_path / "mirror")
    assert text_of(rehearsed.settings["local"]) == "changed\0file\0"


def test_text_on_all_cores_gets_the_tokens_that_it_gets_on_one(tmp_path, monkeypatch):
    folder, text = save_tokenizer(tmp_path / "tokenizer", bos=True), [PROSE * 250, "a"] * 4
    on_one = all_ids(write_jsonl(tmp_path / "a.jsonl", text), tokenizer=folder)
    monkeypatch.setattr(tokens, "_JOB_CHARACTERS", 100)
    monkeypatch.setattr(processes, "_cores", lambda: 2)
    assert all_ids(write_jsonl(tmp_path / "b.jsonl", text), tokenizer=folder) == on_one


def test_without_the_extra(tmp_path, monkeypatch):
    WRITERS["a.parquet"](tmp_path / "a.parquet", ROWS)
    monkeypatch.setitem(sys.modules, "datasets", None)
    for settings in ({"local": tmp_path}, {"hf_name": "a/b"}):
        with raises("extra-missing", naming="--extras hf"):
            loader(**settings)
