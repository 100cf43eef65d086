"""Composer's import and the model's build, on trial. A stand-in Composer keeps the children quick."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from composer_ext.environment import imports
from composer_ext.environment.rules import judge
from composer_ext.errors import install_command
from composer_ext.train.config.load import load_config
from composer_ext.train.preflight.examine import with_startup
from composer_ext.train.preflight.gate import preflight
from composer_ext.train.preflight.startup import start_in_child
from tests.environment.machines import job, machine, only
from tests.expect import raises

NO_FP8 = "algorithms.fp8_ckpt.fp8.backend=none"


def finding(facts=None):
    return only("library-import", judge(with_startup(facts or machine(), start_in_child(None)), job()))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise RuntimeError('no luck')", "RuntimeError: no luck"),
        ("import json; json.loads('{')", "JSONDecodeError"),
        ("import helper; helper.register()", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import os; os.abort()", "Aborted"),
        ("import time; time.sleep(600)", "hangs"),
    ],
)
def test_the_package_that_breaks_composers_import_is_named(site, source, words, monkeypatch):
    monkeypatch.setenv(imports.PATIENCE_VARIABLE, "2" if words == "hangs" else "30")
    site.module("composer/__init__.py", "import torchmetrics")
    site.module("torchmetrics/__init__.py", source)
    site.module("helper.py", "def register(): 1 / 0")
    site.distribution("torchmetrics", "1.2.3")
    found = finding()
    assert (found.severity, "torchmetrics 1.2.3" in found.message, words in found.message) == ("error", True, True)
    assert found.fix == f"pip uninstall -y torchmetrics && {install_command()}"


def test_the_real_transformers_beside_the_wrong_tokenizers(site):
    site.module("composer/__init__.py", "import transformers")
    site.distribution("tokenizers", "0.1.0")
    found = finding()
    assert ("imports transformers" in found.message, "0.1.0 is installed" in found.message) == (True, True)
    assert found.fix.startswith("pip install 'tokenizers")


def test_an_error_that_a_library_wraps_is_followed_to_its_cause(site):
    site.module("composer/__init__.py", "try: import inner\nexcept OSError as e: raise ImportError('See above') from e")
    site.module("inner.py", "raise OSError('the reason')")
    assert all(words in finding().message for words in ("imports inner", "the reason"))


def test_a_fault_that_has_a_finding_of_its_own_is_given_once(site):
    site.module("composer/__init__.py", "import torchao")
    site.module("torchao/__init__.py", "raise OSError")
    facts = with_startup(machine(failures={"torchao": "OSError"}), start_in_child(None))
    assert [found.id for found in judge(facts, job("emulated"))] == ["torchao-import"]
    assert [found.id for found in judge(facts, job("none"))] == ["library-import"]
    no_torch = replace(facts, present=facts.present - {"torch"})
    assert [found.id for found in judge(no_torch, job("none"))] == ["torch-import"]


def test_the_check_and_the_train_command_try_what_only_this_run_imports(check, tmp_path, monkeypatch):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/index.json").write_text("{}")
    for module in ("streaming", "wandb"):
        monkeypatch.setitem(sys.modules, module, None)
    assert check("quickstart", NO_FP8) == (0, {})
    status, found = check("quickstart", NO_FP8, f"variables.data_local={tmp_path}")
    assert (status, found["library-import"]["fix"]) == (1, install_command("--extras", "streaming"))
    with raises("environment", "pip install wandb"):
        preflight(load_config("quickstart", [NO_FP8, "loggers.wandb.project=x"]), "quickstart")


def hf_model(folder, **settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return ["model=null", f"model={{name: hf_causal_lm, pretrained_model_name_or_path: {folder}}}"]


def test_the_shapes_and_names_are_the_built_models(tmp_path, check):
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = hf_model(tmp_path, model_type="gpt_neox", **sizes)
    assert "mlp.dense_h_to_4h (64 → 100)" in check("quickstart", *model)[1]["layer-shape"]["message"]
    misspelt = "algorithms.fp8_ckpt.fp8.exclude=[query_key_valu]"
    assert "query_key_value" in check("quickstart", *model, misspelt)[1]["config"]["fix"]
    with raises("environment", "query_key_value"):
        preflight(load_config("quickstart", [*model, misspelt]), "quickstart")
    (tmp_path / "config.json").unlink()
    status, found = check("quickstart", *model)
    assert (status, "config.json" in found["not-checked"]["message"]) == (0, True)


def test_a_model_that_this_transformers_lacks_is_an_error(tmp_path, check):
    status, found = check("quickstart", *hf_model(tmp_path, model_type="from_next_year"))
    assert (status, "from_next_year" in found["config"]["message"]) == (1, True)


@pytest.mark.slow
def test_the_real_composer_builds_the_model_in_a_child_beside_a_broken_te(site):
    site.te("raise RuntimeError('broken')")
    startup = start_in_child(load_config("mpt-3b"))
    assert startup.imports.failure is None
    assert startup.model.linears["model.transformer.blocks.31.ffn.up_proj"] == (2560, 10240)


def test_what_was_imported_without_collecting_is_still_freed_at_exit():
    code = """
from composer_ext.environment.import_trial import without_collecting
with without_collecting():
    cycle = type("Cycle", (), {"__del__": lambda self, print=print: print("freed")})()
    cycle.itself = cycle
    del cycle
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "freed\n"
