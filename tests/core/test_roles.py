"""Layers that stay out of FP8 by their role or shape."""

import peft
import pytest
import torch
from torch import nn

from composer_ext.core.transform import transform
from composer_ext.train.config.load import load_config
from composer_ext.train.models.build import build_model
from tests.published_models import overrides_for
from tests.tiny import Block, Tiny, algorithm


class HandWritten(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base, self.b, self.a = base, nn.Linear(rank, base.out_features), nn.Linear(base.in_features, rank)


@pytest.mark.parametrize("rank", [16, 256])
@pytest.mark.parametrize("by_peft", [True, False])
def test_adapters_of_any_rank_stay_out_and_their_frozen_base_goes_in(rank, by_peft):
    def chosen(**fp8):
        model = Tiny(depth=2)
        if by_peft:
            peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules=["qkv"]), model)
        else:
            for block in model.requires_grad_(False).model.blocks:
                block.attn.qkv = HandWritten(block.attn.qkv, rank)
        return transform(model, algorithm(fp8=fp8).options).conversion

    conversion = chosen()
    assert len(conversion.layers) == 2 * 4 and not any(
        layer.weight.requires_grad for layer in conversion.layers.values()
    )
    assert sum("adapter" in reason for reason in conversion.skipped.values()) == 2 * 2
    assert len(chosen(include=["blocks.0.attn"]).layers) == 2 * 4 + 2


def test_a_narrow_layer_in_a_wide_model_stays_out_unless_included():
    class WithHeadGates(Block):
        def __init__(self, width, dropout):
            super().__init__(width, dropout)
            self.per_head, self.keys = nn.Linear(width, 32), nn.Linear(width, 256)

    def applied(**fp8):
        with torch.device("meta"):
            return transform(Tiny(width=4096, block=WithHeadGates), algorithm(fp8=fp8).options)

    assert "3 (per_head): too narrow" in applied().rows()["Layers skipped"] and len(applied().layers) == 3 * 5
    assert len(applied(include=["per_head"]).layers) == 3 * 6
    assert len(applied(include=["per_head"], exclude=["blocks.0"]).layers) == 2 * 6


def test_nearly_all_of_qwen3_30b_a3b_runs_in_fp8(tmp_path):
    """Its blocks are all alike, so two have the share of all 48."""
    overrides = [*overrides_for("qwen3-30b-a3b", tmp_path), "model.config_overrides.num_hidden_layers=2"]
    config = load_config("qwen3-30b-a3b", [*overrides, "algorithms.fp8_ckpt.fp8.backend=torchao"])
    applied = transform(build_model(config.model, meta=True), algorithm("torchao").options)
    assert applied.conversion.share_in_fp8 > 0.999
    assert sum("router" in reason for reason in applied.conversion.skipped.values()) == 2
