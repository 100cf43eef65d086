"""YAML as people save it gives the clean file's result; what is wrong gets the file, the line and the cause."""

import re
import sys

import pytest

from composer_ext.errors import ComposerExtError, UsageError
from composer_ext.train.config.load import SHIPPED, load_config, read_yaml
from composer_ext.train.config.syntax import MAX_BYTES

CLEAN = (SHIPPED / "quickstart.yaml").read_text(encoding="utf-8")


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "my runs [old]" / "café.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def refusal(path, *overrides):
    with pytest.raises(ComposerExtError) as caught:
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
    ("content", "expected"),
    [
        ("model:\n\tname: x\n", "line 2.*tab"),
        ("a: 1\nmodel:\n  d: 1\n  d: 2\n", "line 4.*`d` appears twice"),
        ("a: 1\nb: [1, 2\nc: 3\n", "line 3.*from line 2"),
        ("a: 1\nb: café\n".encode("latin-1"), "line 2.*not in UTF-8"),
        ("a: 1\n".encode("utf-16"), "line 1.*not in UTF-8"),
        ("a: 1\nb: !!python/object/apply:os.getpid []\n", "line 2.*never builds objects"),
        ("a: 1\n---\nb: 2\n", "line 2.*another document"),
        ("model:\n\xa0 name: x\n", "line 2.*non-breaking space"),
        ("a: 1\nb:\xa02\nc: 3\n", "line 2.*non-breaking space"),
        ("```yaml\na: 1\n```\n", "line 1.*Markdown"),
        ("a: ${b\n", "key a"),
        ("- a\n- b\n", "not a config"),
        ("just words\n", "not a config"),
        ("# nothing\n", "no settings"),
        ("a: !!int one\n", "Can't read"),
        ("a: \x00\n", "Can't read"),
    ],
)
def test_a_wrong_file_names_the_place_and_the_cause(save, content, expected):
    path = save(content)
    message = refusal(path)
    assert str(path) in message
    assert re.search(expected, message, re.DOTALL)


def test_two_algorithms_keys_show_the_merged_form(save):
    first = "algorithms:\n  gradient_clipping: {clipping_type: norm, clipping_threshold: 1e-1}\n"
    message = refusal(save(first + "seed: 1\nalgorithms: [fp8_ckpt]\n"))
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
    message = refusal(save("variables: {length: 1}\na: ${variables.lenght}\nb: ${length}\nc: ${d}\nd: ${c}\n"))
    assert "a: ${variables.lenght} refers to nothing. Did you mean `length`?" in message
    assert "b: ${length} refers to nothing. Did you mean `variables.length`?" in message
    assert "c: This refers to itself" in message


@pytest.mark.parametrize(
    ("value", "expected"), [("${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"), ("???", "mandatory")]
)
def test_a_value_that_is_not_there_names_its_key(save, value, expected):
    assert re.search(f"model.name: .*{expected}", refusal(save(f"model:\n  name: {value}\n")))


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
    assert "can be resolved" in refusal(save(f"r: oc.coerce\na: {reference}\n"))
    assert "can be resolved" in refusal(save("r: oc.coerce\n"), f"a={reference}")
    assert "loaded_by_config" not in sys.modules


def growing(line):
    return "k0: &k0 text\n" + "".join(f"k{n + 1}: &k{n + 1} {line.replace('N', str(n))}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1\n" + "#" * MAX_BYTES, "larger than 1 MiB"),
        ("a: " + "[" * 200_000, "deeper than 32"),
        ("a: [" + "1," * 100_000 + "]", "more than 20000"),
        (growing("[" + "*kN, " * 9 + "]"), "aliases"),
        (growing("[" * 30 + "*kN" + "]" * 30), "deeper than 32"),
        (growing("${kN}" * 9), "references followed"),
        (growing("[" + "'${kN}', " * 9 + "]"), "references followed"),
    ],
    ids=["size", "depth", "values", "aliases", "deep-aliases", "text-references", "list-references"],
)
def test_a_config_past_the_limits_is_refused(save, text, expected):
    assert expected in refusal(save(text))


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
        with pytest.raises(UsageError, match=f"Did you mean `{meant}`"):
            read_yaml(typed)
