import pytest

from composer_ext.core.validation import validate
from composer_ext.train.config.data import LoaderConfig, TokenizerConfig
from composer_ext.train.data import documents
from composer_ext.train.data.build import warn_if_not_held_out
from composer_ext.train.data.tokenizer import build_tokenizer
from tests.expect import raises, refuses, warns
from tests.train.data.loaders import (
    PROSE,
    all_ids,
    batches,
    loader,
    numbered_text,
    numbers,
    rows,
    save_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")

AS_SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no final newline": lambda text: text.rstrip("\n"),
    "blank lines": lambda text: f"\n  \n{text}\n\n \n",
}


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_files_as_people_save_them(tmp_path, saved):
    folder = tmp_path / "my [data] é"
    folder.mkdir()
    (folder / "a b.TXT").write_bytes(saved(PROSE).encode())
    (folder / "b.jsonl").write_bytes(saved('{"text": "Zoë\u2028x"}\n\n{"id": 1, "text": "two\\nlines"}\n').encode())
    (folder / "._a b.txt").write_bytes(b"\0\5\26\7")
    assert bytes(all_ids(folder)).decode() == PROSE.rstrip() + "\0Zoë\u2028x\0two\nlines\0"


def test_home_folder_in_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("hello")
    assert bytes(all_ids("~/a.txt")) == b"hello\0"


@pytest.mark.parametrize(
    ("name", "content", "id", "naming"),
    [
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "data-encoding", "a.txt, line 3"),
        ("a.txt", "café".encode("cp1252"), "data-encoding", "0xe9"),
        ("a.txt", "hello".encode("utf-16"), "data-encoding", "line 1"),
        ("a.txt", "hello".encode("utf-16-le"), "data-encoding", "line 1"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "data-encoding", "line 2"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "row-without-text", "a.jsonl, line 3"),
        ("a.jsonl", b'{"body": "b"}', "row-without-text", "body"),
        ("a.jsonl", b'{"text": null}', "row-without-text", "null"),
        ("a.jsonl", b'[{"text": "a"}]', "row-without-text", "line 1"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "row-not-json", "line 2"),
        ("a.jsonl", b"[" * 100_000, "row-not-json", "line 1"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "row-without-text", "ud83d"),
        ("a.txt", b" \n\n", "data-empty", "a.txt"),
        ("a.jsonl", b"", "data-empty", "a.jsonl"),
        ("a.txt", b"short", "data-too-small", "6 tokens"),
        ("a.txt", b"one sample", "data-too-small", "global_train_batch_size"),
        ("a.txt", "é".encode() * 20, "token-beyond-vocabulary", "195"),
        ("a.csv", b"text", "data-missing", "a.csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_gets_one_message(tmp_path, name, content, id, naming):
    (tmp_path / name).write_bytes(content)
    with raises(id, naming):
        loader(tmp_path / name, vocab_size=128)


def test_a_missing_path_and_an_empty_folder(tmp_path):
    with raises("data-missing", naming="nothing"):
        loader(tmp_path / "nothing")
    with raises("data-missing"):
        loader(tmp_path)


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("composer_ext.train.data.rows.MAX_ROW_CHARACTERS", 32)
    path = write_jsonl(tmp_path / "a.jsonl", ["x" * 20, "x" * 21])
    with raises("row-too-long", naming="line 2"):
        loader(path)


def test_what_is_left_out_is_named(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one", "", "two", " "])
    (tmp_path / "b.jsonl.gz").write_bytes(b"")
    with warns("files-unused", "b.jsonl.gz"), warns("rows-empty", "line 2"):
        assert bytes(all_ids(tmp_path)) == b"one\0two\0"


@pytest.mark.parametrize("bos", [False, True])
def test_a_long_document_gets_the_tokens_it_would_get_whole(tmp_path, bos):
    from transformers import AutoTokenizer

    folder, text = save_tokenizer(tmp_path / "tokenizer", bos=bos), (PROSE * 700).rstrip()
    assert len(list(documents.cut_document(text[at : at + 999] for at in range(0, len(text), 999)))) > 2
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    expected = [*AutoTokenizer.from_pretrained(folder)(text)["input_ids"], 1]
    assert (expected[0] == 0) == bos
    assert all_ids(tmp_path / "a.txt", tokenizer=folder) == expected
    assert all_ids(write_jsonl(tmp_path / "a.jsonl", [text, text]), tokenizer=folder) == expected * 2


def test_tokenizer_keywords(tmp_path):
    name = str(save_tokenizer(tmp_path))
    plain = build_tokenizer(TokenizerConfig(name=name, kwargs={"model_max_length": 8}))
    assert build_tokenizer(TokenizerConfig(name=name, kwargs={"eos_token": "<s>"})).eos_token_id == 0
    padded = build_tokenizer(TokenizerConfig(name=name, kwargs={"pad_token": "<pad>"}))
    assert (padded.vocab_size, padded.eos_token_id) == (plain.vocab_size + 1, 1)
    (tmp_path / "tokenizer.json").write_text("{")
    with raises("tokenizer-load"):
        build_tokenizer(TokenizerConfig(name=name))


@pytest.mark.slow
def test_gpt2_from_the_hub_matches_transformers():
    from transformers import AutoTokenizer

    ours = build_tokenizer(TokenizerConfig(name="openai-community/gpt2"))
    theirs = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert (ours.vocab_size, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    assert ours.encode([PROSE])[0].tolist() == theirs(PROSE)["input_ids"]


def test_the_builtin_corpus_has_a_notice_and_a_held_out_part(capsys):
    train, evaluation = loader("builtin", length=256), loader("builtin", length=256, train=False)
    assert "built-in corpus" in capsys.readouterr().err
    warn_if_not_held_out(train, evaluation)
    trained, held_out = b"".join(map(bytes, rows(train))), rows(evaluation)
    assert len(held_out) > 100
    assert sum(bytes(row) in trained for row in held_out[:-1]) == 0
    with warns("eval-overlaps-training"):
        warn_if_not_held_out(train, loader("builtin", train=False, split="train"))


def test_the_builtin_corpus_fills_the_largest_shipped_batch():
    spec = loader("builtin", batch=1024, length=2048, shuffle=True)
    assert next(iter(spec.dataloader))["input_ids"].shape == (1024, 2048)


def test_text_without_splits_is_divided(tmp_path):
    path = numbered_text(tmp_path / "a.txt", 100)
    train, evaluation = loader(path, split="train"), loader(path, split="val", train=False)
    warn_if_not_held_out(train, evaluation)
    assert numbers(rows(train)) == list(range(90))
    assert b"".join(map(bytes, rows(evaluation))) == path.read_bytes()[721:] + b"\0"


def test_a_folders_own_splits(tmp_path):
    (tmp_path / "train").mkdir()
    numbered_text(tmp_path / "train" / "a.txt", 10)
    with raises("split-missing", naming="`val`"):
        loader(tmp_path, split="val", train=False)
    (tmp_path / "val-00.txt").write_text("held out")
    assert numbers(rows(loader(tmp_path, split="train"))) == list(range(10))
    assert bytes(all_ids(tmp_path, split="val")) == b"held out\0"
    with warns("eval-overlaps-training", naming="val-00.txt"), warns("held-out-trained", naming="val-00.txt"):
        warn_if_not_held_out(loader(tmp_path), loader(tmp_path, split="val", train=False))


def test_evaluating_on_the_training_file_under_another_name(tmp_path):
    path = numbered_text(tmp_path / "a.txt", 10)
    (tmp_path / "b.txt").symlink_to(path)
    with warns("eval-overlaps-training"):
        warn_if_not_held_out(loader(path), loader(tmp_path / "b.txt", train=False))


@pytest.mark.parametrize(
    ("key", "expected"), [("eos_token_id", [0, 0, 0, 1, 1, 2, 2, 2]), ("bos_token_id", [0, 0, 1, 1, 2, 2, 2, 3])]
)
def test_sequence_ids(tmp_path, key, expected):
    path = write_jsonl(tmp_path / "a.jsonl", ["ab", "c", "de"])
    assert batches(loader(path, batch=1, **{key: 0}))[0]["sequence_id"].tolist() == [expected]
    assert "sequence_id" not in batches(loader(path, batch=1))[0]


@pytest.mark.parametrize(
    ("dataset", "id", "naming"),
    [
        ({"num_canonical_nodes": 2}, "key-unused", "num_canonical_nodes"),
        ({"eos_token_id": 7}, "eos-token-differs", "7"),
        ({"max_seq_len": 4}, "sequence-length-differs", "4"),
    ],
)
def test_doubtful_settings_get_a_warning(tmp_path, dataset, id, naming):
    with warns(id, naming):
        loader(numbered_text(tmp_path / "a.txt", 4), **dataset)


@pytest.mark.parametrize(
    ("settings", "key", "naming"),
    [
        ({"name": "text_denoising", "dataset": {"hf_name": "x"}}, "name", "docs/llm-foundry.md"),
        ({"dataset": {"local": "a", "shufle": True}}, "dataset.shufle", "`shuffle`"),
        ({"dataset": {"remote": None}}, "dataset.local", ""),
        ({"dataset": {"local": "a", "streams": {"b": {"local": "b"}}}}, "dataset.streams", ""),
        ({"dataset": {"streams": {"a": {"local": "a", "proportion": 1}, "b": {"local": "b"}}}}, "dataset.streams", ""),
        ({"dataset": {"local": "a", "batching_method": "stratified"}}, "dataset.batching_method", "`random`"),
        ({"dataset": {"local": "a", "cache_limit": "1tb"}}, "dataset.cache_limit", "`remote`"),
        ({"dataset": {"local": "~nouser/x"}}, "dataset.local", "~nouser"),
        ({"dataset": {"remote": "~nouser/x"}}, "dataset.remote", "~nouser"),
        ({"dataset": {"streams": {"a": {"local": "a\0"}}}}, "dataset.streams.a.local", ""),
        ({"dataset": {"local": "a", "split": "x" * 300}}, "dataset.split", ""),
        ({"dataset": {"local": "a", "shuffle_block_size": 10**30}}, "dataset.shuffle_block_size", ""),
        ({"dataset": {"local": "a", "eos_token_id": 10**30}}, "dataset.eos_token_id", ""),
        ({"dataset": {"local": "a"}, "timeout": float("inf")}, "timeout", ""),
        ({"dataset": {"local": "a"}, "num_workers": 10**6}, "num_workers", ""),
    ],
)
def test_wrong_settings(settings, key, naming):
    with refuses(f"train_loader.{key}", naming=naming):
        validate(LoaderConfig, settings, "train_loader")


def test_a_tokenizer_in_nobodys_home_folder():
    with refuses("tokenizer.name", naming="~nouser"):
        validate(TokenizerConfig, {"name": "~nouser/x"}, "tokenizer")


def test_an_end_of_text_id_from_the_models_config(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").unlink()
    (folder / "config.json").write_text('{"eos_token_id": 70000}')
    assert all_ids(numbered_text(tmp_path / "a.txt", 1), tokenizer=folder, vocab_size=70001)[-1] == 70000
    (folder / "config.json").write_text('{"eos_token_id": "</s>"}')
    with raises("tokenizer-load", naming="</s>"):
        build_tokenizer(TokenizerConfig(name=str(folder)))


@pytest.mark.parametrize(
    ("local", "settings"),
    [
        ("builtin", {"epoch_size": "999b"}),
        (None, {"streams": {"a": {"local": "builtin", "choose": 10**30}}}),
        ("builtin", {"epoch_size": "1b", "shuffle_block_size": "1b"}),
        ("builtin", {"length": 10**12, "train": False}),
    ],
)
def test_a_size_that_no_machine_holds_is_refused(local, settings):
    with raises("data-too-large"):
        loader(local, **settings)


def test_a_stream_whose_share_rounds_to_nothing_is_named(tmp_path):
    large, small = (str(numbered_text(tmp_path / name, 10)) for name in ("a.txt", "b.txt"))
    with warns("stream-unused", naming="b.txt"):
        loader(streams={"a": {"local": large, "proportion": 1}, "b": {"local": small, "proportion": 0.001}})
