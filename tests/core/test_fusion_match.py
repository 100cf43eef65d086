"""What is found to be fusable. A fusion must never change the function that a block computes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from composer_ext.core.fusion.compile_around import compiled_where_it_pays
from composer_ext.core.fusion.match import match_blocks
from composer_ext.core.options import Options
from tests.awkward import llama
from tests.tiny import Tiny


class FeedForward(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


class Block(nn.Module):
    def __init__(self, compute, norm=None, after=None):
        super().__init__()
        self.norm, self.ffn = norm or nn.LayerNorm(16, eps=1e-3), FeedForward(compute)
        self.after = after or nn.Identity()

    def forward(self, x):
        return x + self.after(self.ffn(self.norm(x)))


def swiglu(ffn, x):
    return ffn.down(ffn.up(x) * F.silu(ffn.gate(x)))


def matches(*blocks):
    model = nn.ModuleList(blocks).to("meta")
    return list(match_blocks(model, dict(model.named_children()), dict(model.named_modules())).values())


def test_a_gated_feed_forward_is_found_with_its_gate_first():
    ((fusion,),) = [match.fusions for match in matches(Block(swiglu))]
    assert (fusion.projections, fusion.feed_forward.activation) == (("ffn.gate", "ffn.up"), "swiglu")
    assert (fusion.norm.kind, fusion.norm.eps, fusion.norm.zero_centered) == ("LayerNorm", 1e-3, False)
    assert fusion.feed_forward.ends_block
    assert not matches(Block(swiglu, after=nn.Dropout(0.1)))[0].fusions[0].feed_forward.ends_block


NEARLY = {
    "exact GELU": lambda ffn, x: ffn.down(ffn.up(x) * F.gelu(ffn.gate(x))),
    "a clamp": lambda ffn, x: ffn.down(ffn.up(x).clamp(-100, 100) * F.silu(ffn.gate(x))),
    "a slight factor": lambda ffn, x: ffn.down(ffn.up(x) * F.silu(ffn.gate(x)) * 1.001),
    "a rare dropout": lambda ffn, x: ffn.down(F.dropout(ffn.up(x) * F.silu(ffn.gate(x)), 1e-9)),
    "a kept activation": lambda ffn, x: ffn.down(vars(ffn).setdefault("kept", ffn.up(x) * F.silu(ffn.gate(x)))),
    "a loss on the side": lambda ffn, x: [y := swiglu(ffn, x), [].append(y.square().mean())][0],
    "a branch on values": lambda ffn, x: y if (y := swiglu(ffn, x)).isfinite().all() else y * 0,
    "a scaled output": lambda ffn, x: swiglu(ffn, x) * 2,
    "an output scaled in place": lambda ffn, x: swiglu(ffn, x).mul_(2),
}


@pytest.mark.parametrize("name", NEARLY)
def test_what_is_only_nearly_a_known_feed_forward_is_fused_up_to_its_activation(name):
    (match,) = matches(Block(NEARLY[name]))
    assert [(fusion.norm.name, fusion.feed_forward) for fusion in match.fusions] == [("norm", None)]
    assert len(match.reasons) == 1


class OddNorm(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.weight, self.eps, self.compute = nn.Parameter(torch.ones(16)), 1e-6, compute

    def forward(self, x):
        return self.compute(x, self.weight, self.eps)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x, weight, eps: F.rms_norm(x, (16,), 1 + weight, eps), ("RMSNorm", True)),
        (lambda x, weight, eps: F.layer_norm(x, (16,), weight, None, eps).type_as(x), ("LayerNorm", False)),
        (lambda x, weight, eps: x / (x.square().mean(-1, True).sqrt() + eps) * weight, None),
        (lambda x, weight, eps: F.rms_norm(x, (16,), weight, 2 * eps), None),
        (lambda x, weight, eps: x * weight, None),
    ],
)
def test_a_norm_is_known_by_its_values(compute, expected):
    (match,) = matches(Block(swiglu, OddNorm(compute)))
    norm = match.fusions[0].norm
    assert (norm and (norm.kind, norm.zero_centered)) == expected
    assert bool(match.reasons) == (expected is None)


def test_a_feed_forward_with_a_buffer_is_not_bypassed_though_the_buffer_is_all_ones():
    block = Block(lambda ffn, x: ffn.down(ffn.up(x) * F.silu(ffn.gate(x)) * ffn.mask))
    block.ffn.register_buffer("mask", torch.ones(32), persistent=False)
    assert matches(block)[0].fusions[0].feed_forward is None


def test_a_norm_whose_output_is_read_elsewhere_stays_by_itself():
    (match,) = matches(Block(lambda ffn, x: swiglu(ffn, x) + x))
    assert [str(fusion) for fusion in match.fusions] == ["ffn.up + ffn.gate"]


def test_blocks_of_one_class_with_other_settings_are_matched_apart():
    found = matches(Block(swiglu), Block(swiglu, nn.LayerNorm(16, eps=1e-2)), Block(NEARLY["a clamp"]))
    assert [(match.fusions[0].norm.eps, not match.reasons) for match in found] == [
        (1e-3, True),
        (1e-2, True),
        (1e-3, False),
    ]


def test_a_block_that_needs_other_arguments_is_left_alone_with_the_reason():
    (match,) = matches(Block(lambda ffn, x: {}["mask"]))
    assert not match.fusions and "KeyError" in match.reasons[0]


def test_the_blocks_own_hooks_do_not_run():
    block = Block(swiglu)
    block.ffn.register_forward_hook(lambda *_: 1 / 0)
    assert matches(block)[0].fusions


@pytest.mark.parametrize(
    ("model", "settings", "compiled"),
    [
        (llama, {}, True),
        (Tiny, {}, False),
        (llama, {"compile": False}, False),
        (llama, {"fp8": {"fuse": False}}, False),
        (llama, {"checkpoint": {"keep": "attention"}}, False),
        (llama, {"fsdp_units": ["mlp"]}, False),
    ],
)
def test_auto_compiles_rotary_blocks_unless_a_given_setting_rules_it_out(model, settings, compiled):
    assert (compiled_where_it_pays(Options(**settings), model()).compile_keywords is not None) == compiled
