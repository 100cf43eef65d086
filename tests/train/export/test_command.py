"""Which checkpoints export, which are refused, and what a failure leaves."""

import gzip
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from composer_ext.train.config.load import load_config
from composer_ext.train.export import description, writing
from composer_ext.train.export.checkpoint import find_checkpoint
from composer_ext.train.export.description import Description
from composer_ext.train.export.destination import local_folder
from composer_ext.train.export.model import build_skeleton
from composer_ext.train.models.build import build_model
from tests.expect import raises, warns
from tests.ranks import run_ranks
from tests.train.export.runs import assert_same_logits, export, load, logits_of, save_base, train
from tests.train.models.small_hf import config_of

KEPT = Path(__file__).parents[1] / "saving" / "kept"
FULL = KEPT / "2/full/ep0-ba3-rank0.pt"
YAML = ("--yaml", KEPT / "2/run.yaml")


def trained_logits(checkpoint):
    """Through torch's own readers."""
    model = build_model(load_config(checkpoint.parents[1] / "run.yaml").model, meta=False)
    if checkpoint.is_dir():
        dcp.load({"state": {"model": model.state_dict()}}, checkpoint_id=checkpoint, no_dist=True)
    else:
        model.load_state_dict(torch.load(checkpoint, weights_only=False)["state"]["model"])
    return logits_of(model)


def edited(change):
    checkpoint = torch.load(FULL, weights_only=False)
    change(checkpoint["state"])
    torch.save(checkpoint, "edited.pt")
    return "edited.pt"


def contents(folder):
    return {str(file): file.is_file() and file.read_bytes() for file in Path(folder).rglob("*")}


@pytest.mark.parametrize("name", ["full/ep0-ba3-rank0.pt", "sharded/ep0-ba3"])
@pytest.mark.parametrize("release", ["1", "2"])
def test_a_released_checkpoint_exports_with_its_yaml(release, name):
    checkpoint = KEPT / release / name
    with raises("export-needs-yaml", naming="--yaml"):
        export(checkpoint, "out")
    export(checkpoint.parent, "out", "--yaml", KEPT / release / "run.yaml")
    assert_same_logits(load("out"), trained_logits(checkpoint))


def test_a_wrong_yaml_is_noticed():
    for override in ("model.n_layers=2", "model.d_model=32", "model.no_bias=false"):
        with raises("checkpoint-mismatch"):
            export(FULL, "out", *YAML, override)
    with raises("checkpoint-mismatch", naming="wpe"):
        export(FULL, "out", *YAML, "model.attn_config.alibi=true")
    with raises("checkpoint-mismatch", naming="n_heads"):
        export(KEPT / "2/full", "out", *YAML, "model.n_heads=4")
    assert not Path("out").exists()
    with warns("export-yaml-differs", naming="logit_scale"):
        export(KEPT / "2/full", "out", *YAML, "model.logit_scale=2")


def test_compressed_and_renamed_checkpoints_export():
    Path("a.pt.gz").write_bytes(gzip.compress(FULL.read_bytes()))
    with tarfile.open("b.tar.gz", "w:gz") as archive:
        archive.add(FULL, "composer_states.pt")
    shutil.copy(FULL, "my [best] run")
    for number, name in enumerate(["a.pt.gz", "b.tar.gz", "my [best] run"]):
        export(name, f"new/{number}", *YAML)
    assert len({Path(f"new/{number}/model.safetensors").read_bytes() for number in range(3)}) == 1


def test_a_save_folders_newest_is_its_link_or_else_its_highest():
    for name in ("ep0-ba9-rank0.pt", "ep0-ba10-rank0.pt", "damaged-ep0-ba11-rank0.pt", "notes-99.txt"):
        Path(name).touch()
    assert find_checkpoint(Path()).name == "ep0-ba10-rank0.pt"
    Path("latest-rank0.pt").symlink_to("ep0-ba9-rank0.pt")
    assert find_checkpoint(Path()).name == "ep0-ba9-rank0.pt"
    assert find_checkpoint(KEPT / "1/sharded/ep0-ba3/__1_0.distcp").name == "ep0-ba3"


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_a_checkpoint_runs():
    export(edited(lambda state: state.update(note=MakesAFolder())), "full", *YAML)
    sharded = shutil.copytree(KEPT / "2/sharded/ep0-ba3", Path("sharded"))
    index = pickle.loads((sharded / ".metadata").read_bytes())
    index.planner_data = MakesAFolder()
    (sharded / ".metadata").write_bytes(pickle.dumps(index))
    export(sharded, "from-shards", *YAML)
    assert not Path("ran").exists()
    torch.load("edited.pt", weights_only=False)
    assert Path("ran").exists()


def test_a_description_gives_only_plain_files_and_has_a_version(monkeypatch):
    names = ["tokenizer.json", "additional_chat_templates/a.jinja", "../x.json", "/x.json", "x.py", "model.safetensors"]
    packed = Description(dict.fromkeys(names, b"")).packed()
    assert list(Description.unpacked(packed).files) == names[:2]
    monkeypatch.setattr(description, "VERSION", 0)
    with raises("newer-format"):
        Description.unpacked(packed)


def test_a_stored_config_names_no_kernel_and_no_later_layout():
    saved = json.loads(config_of("llama").to_json_string())

    def skeleton(**keys):
        return build_skeleton(Description({"config.json": json.dumps(saved | keys).encode()}))

    kernels = dict.fromkeys(("_attn_implementation_internal", "_experts_implementation_internal"), "some/kernel")
    assert "some/kernel" not in vars(skeleton(**kernels).config).values()
    with raises("export-model-unknown", naming="99.0"):
        skeleton(transformers_version="99.0")
    with raises("export-model-unknown", naming="unheard_of"):
        skeleton(model_type="unheard_of")


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
def test_a_model_with_its_own_code_exports_only_when_that_is_trusted(tmp_path):
    """In processes of their own, since transformers remembers a model's code once it has run."""
    overrides = (*save_base(tmp_path / "base"), "model.trust_remote_code=true")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads(Path("base/config.json").read_text()) | {"model_type": "own", "auto_map": auto_map}
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/own.py").write_text(REMOTE_CODE)
    [logits] = run_ranks(1, _train_own_code, tmp_path, overrides)
    run_ranks(1, _export_own_code, tmp_path, overrides, logits)


def _trusting(folder):
    from transformers import dynamic_module_utils

    os.chdir(folder)
    os.environ["COMPOSER_EXT_TRUST_REMOTE_CODE"] = "1"
    dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")


def _train_own_code(folder, overrides):
    _trusting(folder)
    return train(*overrides, "save_folder=saved")


def _export_own_code(folder, overrides, logits):
    _trusting(folder)
    with raises("export-model-unknown", naming="--yaml"):
        export("saved", "out")
    export("saved", "out", "--yaml", "quickstart", *overrides)
    assert Path("out/own.py").read_text() == REMOTE_CODE
    assert_same_logits(load("out", trust_remote_code=True), logits)


def test_damage_is_reported_and_leaves_no_folder():
    whole = FULL.read_bytes()
    weight = torch.load(FULL, weights_only=False)["state"]["model"]["model.transformer.wte.weight"].numpy().tobytes()
    for content in (b"", whole[:-100], b"version https://git-lfs", whole.replace(weight, weight[::-1])):
        Path("damaged.pt").write_bytes(content)
        with raises("checkpoint-unreadable"):
            export("damaged.pt", "out", *YAML)
    saved = shutil.copytree(KEPT / "2/sharded", Path("saved"), symlinks=True)
    (saved / "ep0-ba3/__1_0.distcp").unlink()
    with raises("checkpoint-unreadable", naming="__1_0.distcp"):
        export(saved, "out", *YAML)
    with (saved / "ep0-ba3/.metadata").open("ab") as index:
        index.write(b" ")
    with raises("checkpoint-damaged"):
        export(saved, "out", *YAML)
    assert not Path("out").exists()


@pytest.mark.parametrize(("value", "precision"), [(torch.nan, "float32"), (-1e5, "float16")])
def test_weights_that_are_not_finite_are_refused(value, precision):
    checkpoint = edited(lambda state: state["model"]["model.transformer.norm_f.weight"][3].fill_(value))
    with raises("export-not-finite"):
        export(checkpoint, "out", *YAML, "--precision", precision)


@pytest.mark.parametrize(
    ("arguments", "id"),
    [
        (("nowhere", "out"), "checkpoint-missing"),
        ((".", "out"), "checkpoint-missing"),
        (("s3://bucket/run", "out"), "export-usage"),
        ((FULL, ""), "export-usage"),
        ((FULL, "out", "model.d_model=16"), "export-usage"),
        ((FULL, "out", "--fp8", "--adapter"), "export-usage"),
        ((FULL, "out", "--adapter", *YAML), "export-no-adapters"),
        ((FULL, ".", *YAML), "export-exists"),
        ((FULL, "file", *YAML), "export-failed"),
    ],
)
def test_wrong_arguments_change_nothing(arguments, id):
    Path("file").write_text("mine")
    with raises(id):
        export(*arguments)
    assert contents(".") == {"file": b"mine"}


def test_a_full_disk_leaves_nothing_and_a_kill_leaves_nothing_in_the_way(monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, raises("export-failed", naming="No space"):
        patch.setattr(writing, "save_file", fill_the_disk)
        export(FULL, "out", *YAML)
    assert not contents(".")
    Path("out/.exporting-killed").mkdir(parents=True)
    export(FULL, "out", *YAML)
    assert not list(Path("out").glob(".*")) and load("out")


def test_an_interrupt_at_any_step_keeps_the_old_export(monkeypatch):
    def write(text, names):
        with local_folder(Path("out")) as put:
            for name in names:
                put(name, lambda path: path.write_text(text))

    write("old", ["config.json", "model-00001-of-00001.safetensors", "chat_template.jinja"])
    Path("out/README.md").write_text("mine")
    old, rename, renames = contents("out"), Path.rename, []

    def interrupted(source, target):
        rename(source, target)
        # What a kill would leave now: where there is a config, all the files are from one export.
        texts = [it.read_text() for it in Path("out").iterdir() if it.is_file() and it.name != "README.md"]
        assert not Path("out/config.json").exists() or texts in (["old"] * 3, ["new"] * 3)
        renames.append(source)
        if len(renames) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    new = ["config.json", "model.safetensors", "tokenizer.json"]
    for step in range(1, 7):  # noqa: B007
        renames.clear()
        with pytest.raises(KeyboardInterrupt):
            write("new", new)
        assert contents("out") == old
    write("new", new)
    assert contents("out") == {"out/README.md": b"mine"} | {f"out/{name}": b"new" for name in new}
