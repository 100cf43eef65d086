"""YAML as people save it gives the clean file's result; what is wrong gets the file, the line and the cause."""

import re
import sys

import pytest

from composer_ext.train.config.load import SHIPPED, load_config, read_yaml
from composer_ext.train.config.syntax import MAX_BYTES, MAX_DEPTH, MAX_NODES, MAX_REFERENCES
from tests.expect import raises, refuses

CLEAN = (SHIPPED / "quickstart.yaml").read_text(encoding="utf-8")


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "my runs [old]" / "café.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def refusal(id, path, *overrides):
    with raises(id) as caught:
        read_yaml(path, overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.rstrip(),
        "---\n# Réglages\n" + CLEAN + "...\n",
        CLEAN.replace("  # ", "\t# "),
        CLEAN.replace("lr: 2.0e-3", "lr: 2e-3"),
        CLEAN.replace("0ba\nglobal", "0 ba\nglobal"),
        re.sub(r": ([0-9.e-]+)$", r": '\1'", CLEAN, flags=re.MULTILINE),
        CLEAN.replace("amp_bf16", "AMP_BF16").replace("backend: te", "backend: TE"),
    ],
    ids=["bom", "crlf", "blank", "no-newline", "markers", "tab-comment", "exponent", "spaced-time", "quoted", "case"],
)
def test_ordinary_forms_give_the_clean_result(save, text):
    assert text != CLEAN
    loaded, clean = load_config(save(text)), load_config("quickstart")
    assert loaded.model_dump(exclude={"algorithms"}) == clean.model_dump(exclude={"algorithms"})
    assert loaded.fp8_ckpt == clean.fp8_ckpt


@pytest.mark.parametrize(
    ("content", "id", "place", "detail"),
    [
        ("model:\n\tname: x\n", "yaml-syntax", ", line 2", "tab"),
        ("a: 1\nmodel:\n  d: 1\n  d: 2\n", "yaml-syntax", ", line 4", "`d`"),
        ("a: 1\nb: [1, 2\nc: 3\n", "yaml-syntax", ", line 3", "line 2"),
        ("a: 1\nb: café\n".encode("latin-1"), "yaml-encoding", ", line 2", ""),
        ("a: 1\n".encode("utf-16"), "yaml-encoding", ", line 1", ""),
        ("a: 1\nb: !!python/object/apply:os.getpid []\n", "yaml-syntax", ", line 2", "`!`"),
        ("a: 1\n---\nb: 2\n", "yaml-syntax", ", line 2", "---"),
        ("model:\n\xa0 name: x\n", "yaml-syntax", ", line 2", "non-breaking"),
        ("a: 1\nb:\xa02\nc: 3\n", "yaml-syntax", ", line 2", "non-breaking"),
        ("```yaml\na: 1\n```\n", "yaml-syntax", ", line 1", "```"),
        ("a: ${b\n", "yaml-reference", ", key a", ""),
        ("- a\n- b\n", "yaml-not-config", "", ""),
        ("just words\n", "yaml-not-config", "", ""),
        ("# nothing\n", "yaml-not-config", "", ""),
        ("a: !!int one\n", "yaml-syntax", "", "one"),
        ("a: \x00\n", "yaml-syntax", "", ""),
    ],
)
def test_a_wrong_file_names_the_place_and_the_cause(save, content, id, place, detail):
    path = save(content)
    _, found, rest = refusal(id, path).partition(f"{path}{place}")
    assert found and detail in rest


def test_two_algorithms_keys_show_the_merged_form(save):
    first = "algorithms:\n  gradient_clipping: {clipping_type: norm, clipping_threshold: 1e-1}\n"
    message = refusal("yaml-syntax", save(first + "seed: 1\nalgorithms: [fp8_ckpt]\n"))
    shown = message.partition("Write them as one:\n")[2]
    assert "line 4" in message
    assert read_yaml(save(shown))["algorithms"] == {
        "gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1},
        "fp8_ckpt": {},
    }


def test_references_aliases_and_the_environment(save, monkeypatch):
    monkeypatch.setenv("CORPUS", "${oc.coerce:this.x,1}")
    text = """
    variables: {size: 4, pair: [1, 2], shape: &shape {a: 1}}
    metadata:
      size: ${variables.size}
      near: ${.size}x${variables.pair[1]}
      whole: ${variables.shape}
      through: ${metadata.whole.a}
      merged: {<<: *shape, b: 2}
      corpus: ${oc.env:CORPUS}
      unset: ${oc.env:NO_SUCH_VARIABLE,fallback}
      escaped: \\${variables.size}
    """
    assert read_yaml(save(text))["metadata"] == {
        "size": 4,
        "near": "4x2",
        "whole": {"a": 1},
        "through": 1,
        "merged": {"a": 1, "b": 2},
        "corpus": "${oc.coerce:this.x,1}",
        "unset": "fallback",
        "escaped": "${variables.size}",
    }


def test_every_unresolved_reference_is_reported_with_the_nearest_key(save):
    with refuses("a", "b", "c", "d") as caught:
        read_yaml(save("variables: {length: 1}\na: ${variables.lenght}\nb: ${length}\nc: ${d}\nd: ${c}\n"))
    problems = dict(caught.value.problems)
    assert "`length`" in problems["a"] and "`variables.length`" in problems["b"]


@pytest.mark.parametrize(("value", "naming"), [("${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"), ("???", "")])
def test_a_value_that_is_not_there_names_its_key(save, value, naming):
    with refuses("model.name", naming=naming):
        read_yaml(save(f"model:\n  name: {value}\n"))


@pytest.mark.parametrize(
    "reference",
    [
        "${oc.coerce:loaded_by_config.x,1}",
        "${${r}:loaded_by_config.x,1}",
        "${oc.env:UNSET,${oc.coerce:loaded_by_config.x,1}}",
        "\\\\${oc.coerce:loaded_by_config.x,1}",
    ],
)
def test_a_resolver_never_imports_a_module(save, tmp_path, monkeypatch, reference):
    (tmp_path / "loaded_by_config.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with refuses("a"):
        read_yaml(save(f"r: oc.coerce\na: {reference}\n"))
    with refuses("a"):
        read_yaml(save("r: oc.coerce\n"), [f"a={reference}"])
    assert "loaded_by_config" not in sys.modules


def growing(line):
    return "k0: &k0 text\n" + "".join(f"k{n + 1}: &k{n + 1} {line.replace('N', str(n))}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a: 1\n" + "#" * MAX_BYTES, "1 MiB"),
        ("a: " + "[" * 200_000, MAX_DEPTH),
        ("a: [" + "1," * 100_000 + "]", MAX_NODES),
        (growing("[" + "*kN, " * 9 + "]"), MAX_NODES),
        (growing("[" * 30 + "*kN" + "]" * 30), MAX_DEPTH),
        (growing("${kN}" * 9), MAX_REFERENCES),
        (growing("[" + "'${kN}', " * 9 + "]"), MAX_REFERENCES),
    ],
    ids=["size", "depth", "values", "aliases", "deep-aliases", "text-references", "list-references"],
)
def test_a_config_past_the_limits_is_refused(save, text, limit):
    assert str(limit) in refusal("yaml-limits", save(text)).partition("\n")[2]


def test_older_files_keep_their_variables_at_the_top_level(save):
    text = "data_local: builtin\n" + CLEAN.replace("${variables.data_local}", "${data_local}")
    config = load_config(save(text), ["data_local=elsewhere"])
    assert config.train_loader.dataset.local == "elsewhere"


def test_finding_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("seed: 1")
    (tmp_path / "quickstart").mkdir()  # As a run of that name leaves behind.
    assert read_yaml("~/mine.yaml") == {"seed": 1}
    assert read_yaml("quickstart")["run_name"] == read_yaml("quickstart.yaml")["run_name"] == "quickstart"
    for typed, meant in (
        ("mien.yaml", "mine.yaml"),
        ("quikstart", "quickstart"),
        ("~nobody-here/quickstart", "quickstart"),
    ):
        with raises("yaml-missing", naming=f"`{meant}`"):
            read_yaml(typed)
