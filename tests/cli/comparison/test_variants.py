import pytest
from packaging.version import Version

from composer_ext.cli.comparison.variants import available_recipes, trial_settings, variants
from composer_ext.core.options import Options
from composer_ext.environment.facts import Device, Facts, Package, Torch
from composer_ext.train.config.load import parse_config, read_yaml

ON_AN_H100 = [("te", "tensorwise"), ("te", "delayed"), ("torchao", "tensorwise"), ("torchao", "rowwise")]


def machine(*devices):
    packages = {"torch": Package(Version("2.7.0")), "torchao": Package(Version("0.11.0"))}
    return Facts(packages, frozenset(packages), Torch("12.6"), devices, driver="570.1" if devices else None)


@pytest.mark.parametrize(
    ("facts", "backend"),
    [
        (machine(Device("H100", (9, 0))), "torchao"),
        (machine(Device("A100", (8, 0))), "emulated"),
        (machine(), "emulated"),
    ],
)
def test_emulation_stands_in_only_where_there_is_no_real_fp8(facts, backend):
    recipes, notes = available_recipes(facts, Options())
    assert recipes[:2] == [(backend, "tensorwise"), (backend, "rowwise")]
    assert {name for name, _ in recipes} == {backend}
    assert "Not run: te-tensorwise" in notes[0]


@pytest.mark.parametrize(
    "own",
    [
        "false",
        "{fp8: {fallback: emulated, start: 100ba, stop: 0.9dur}, checkpoint: {targets: none}}",
        "{fp8: {recipe: delayed, cache_weights: true}, checkpoint: {targets: first-4, offload: true, keep: attention}}",
        "{fp8: {fuse: true}, budget: auto}",
        "{fp8: {backend: torchao, all_gather: true}, budget: 70GiB}",
    ],
)
def test_each_variant_is_what_its_name_says(own):
    eager = ["algorithms.fp8_ckpt.compile=false"] if "keep" in own else []
    settings, _ = trial_settings(read_yaml("mpt-1b", [f"algorithms.fp8_ckpt={own}", *eager]), 1, False)
    found = list(variants(parse_config(settings).fp8_ckpt, ON_AN_H100, on_gpu=True))
    assert found[0].name == "bf16+ckpt"
    assert len({variant.name for variant in found}) == (10 if eager else 12)
    for variant in found:
        options = variant.applied_to(settings).fp8_ckpt
        fp8 = options.fp8
        assert variant.name.startswith("bf16" if fp8.backend == "none" else f"{fp8.backend}-{fp8.recipe}")
        assert (fp8.fallback, fp8.start, fp8.stop) == (None, "0ba", None)
        assert (options.checkpoint.targets != "none") == variant.name.endswith("+ckpt")
        assert options.budget == (parse_config(settings).fp8_ckpt.budget if variant.checkpointing else None)
        assert fp8.abilities.fuses or fp8.fuse is not True
        assert (options.compile_keywords is not None) == (
            not eager and ("compiled" in variant.name or fp8.backend == "torchao")
        )


def test_a_large_batch_is_cut_with_a_note():
    settings = read_yaml("mpt-3b")
    trial, notes = trial_settings(settings, 2, keep_batch=False)
    assert trial["global_train_batch_size"] == 64
    assert "64 samples, not 512" in notes[-1]
    assert trial_settings(settings, 2, keep_batch=True)[0]["global_train_batch_size"] == 512
