"""LoRA's frozen base on Transformer Engine."""

from copy import deepcopy

import pytest

from tests.parallel.jobs import gap, on_ranks
from tests.te.conftest import RECIPES
from tests.te.fusing import SIZES, gradients, loss_of, prepared, worst_gap
from tests.te.test_on_ranks import counted
from tests.te_harness import CALLS
from tests.tiny import assert_identical
from tests.train.models.lora_runs import MODES, lora_run, save_llama
from tests.train.models.small_hf import build

SOME = ["q_proj", "v_proj"]


# Each layer has a matmul forward and one backward, less the first block's three whose input needs no gradient.
# Where the feed-forward layers have no adapters they are fused, and two of them share their matmuls.
@pytest.mark.parametrize(
    ("recipe", "targets", "matmuls"), [(RECIPES[0], "all-linear", 2 * 14 - 3), (RECIPES[-1], SOME, 2 * 12 - 3)]
)
def test_a_frozen_weight_gets_no_gradient_and_checkpointing_is_exact(tmp_path, recipe, targets, matmuls):
    save_llama(tmp_path, **SIZES, head_dim=32, initializer_range=0.05)
    built = build(tmp_path, peft_config={"target_modules": targets, "r": 16, "init_lora_weights": False})

    def of_adapters(model):
        return {name: gradient for name, gradient in gradients(model).items() if gradient is not None}

    def run(mode):
        applied = prepared(model := deepcopy(built), recipe, **MODES[mode])
        for _ in range(2):  # The delayed recipe's scales come from the step before.
            model.zero_grad()
            CALLS.clear()
            applied.forward_backward(lambda: loss_of(model))
        return of_adapters(model)

    plain = run("none")
    assert CALLS["fp8_gemm"] == matmuls
    for mode in ("non-reentrant", "reentrant"):
        assert_identical(run(mode), plain)
    loss_of(built).backward()
    assert plain.keys() == of_adapters(built).keys()
    assert 0 < worst_gap(plain, of_adapters(built)) < 0.35


@pytest.mark.slow
def test_sharded_and_resumed(tmp_path):
    save_llama(tmp_path, **SIZES, head_dim=32)
    fp8, lora = {"backend": "te", "recipe": RECIPES[0]}, {"target_modules": SOME, "lora_dropout": 0.1}
    keys = {"fsdp_config": {"state_dict_type": "sharded"}, "global_train_batch_size": 4}
    yamls = {
        name: lora_run(tmp_path, lora, fp8_ckpt={"fp8": fp8, "checkpoint": it}, **keys) for name, it in MODES.items()
    }
    saving = {"save_folder": str(tmp_path / "run"), "autoresume": True}
    yamls |= {"saved": yamls["none"] | saving | {"max_duration": "1ba"}, "resumed": yamls["none"] | saving}
    runs = on_ranks(2, {name: (counted, yaml) for name, yaml in yamls.items()})
    assert runs["none"][1] > 0
    for name in ("non-reentrant", "reentrant", "resumed"):
        assert gap(runs[name][0], runs["none"][0]) == 0, name
    assert all(tensor.any() for name, tensor in runs["none"][0].weights.items() if ".lora_B." in name)
