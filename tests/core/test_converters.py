"""Every weight matrix in a block is in FP8, or is named with its reason."""

import torch
from torch import nn

from composer_ext.core.transform import transform
from tests.tiny import Block, Tiny, algorithm


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stacked = nn.Parameter(torch.zeros(3, width, 4 * width))


class Mixed(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.experts, self.convolution = Experts(width), nn.Conv1d(width, width, 8)
        self.mixing = nn.Parameter(torch.zeros(width, 16 * width))


def test_matrices_outside_linear_layers_are_named_and_counted():
    applied = transform(Tiny(width=32, depth=2, block=Mixed), algorithm().options)
    skipped = {name.removeprefix("model.blocks.1"): reason for name, reason in applied.conversion.skipped.items()}
    assert "stacked" in skipped[".experts"] and "Conv1d" in skipped[".convolution"] and "mixing" in skipped[""]
    # In squares of the width: 12 in linear layers, and 12, 8 and 16 outside them.
    assert applied.conversion.share_in_fp8 == 12 / 48
    assert applied.rows()["Weights in FP8"].startswith("25.0%")
