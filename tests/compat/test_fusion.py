"""The private names in compat/fusion.py and compat/layers.py."""

import sys

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from composer_ext.compat import fusion, layers
from composer_ext.core.fusion.deferred import Deferred
from composer_ext.core.recompute.tensors import take_tensors
from tests.awkward import llama


def test_every_kind_of_hook_is_found():
    layer, every_module = nn.Linear(2, 2), torch.nn.modules.module
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        for register in (
            getattr(layer, f"register_{kind}_hook"),
            getattr(every_module, f"register_module_{kind}_hook"),
        ):
            with register(print):
                assert fusion.call_hooks(layer) == [print]
    assert fusion.call_hooks(layer) == []


def test_backward_is_noticed():
    x, seen = torch.ones(1, requires_grad=True), [fusion.in_backward()]
    x.register_hook(lambda _: seen.append(fusion.in_backward()))
    x.sum().backward()
    assert seen == [False, True]


def test_dispatch_modes_are_left():
    with FlopCounterMode(display=False) as counter, fusion.without_dispatch_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_a_child_under_two_names_is_counted_twice():
    assert len(fusion.children_with_repeats(nn.Sequential(*[nn.ReLU()] * 2))) == 2


def test_the_tensors_of_a_deferred_norm_are_found():
    assert len(take_tensors(Deferred(print, torch.ones(1), torch.ones(1), None))[0]) == 2


def test_hugging_face_attention_turns_eager():
    attention = llama().model.model.layers[0].self_attn
    fusion.use_plain_kernels(attention, sys.modules[type(attention).__module__])
    tables = torch.ones(1, 3, 16), torch.zeros(1, 3, 16)
    # Only eager attention returns its weights.
    assert attention(torch.ones(1, 3, 32), position_embeddings=tables, attention_mask=None)[1] is not None


def test_a_new_layer_keeps_its_parameters_and_takes_the_old_ones_hooks_and_marks():
    old, new = nn.Linear(2, 2).eval(), nn.Linear(2, 2)
    weight, old.mark = new.weight, 1
    old.register_forward_hook(lambda *_: "hooked")
    layers.carry_over(old, new)
    assert new.weight is weight and (new.mark, new.training, new(torch.ones(2))) == (1, False, "hooked")


def test_the_key_of_extra_state():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    assert [layers.extra_state_key("_fsdp_wrapped_module.0")] == list(nn.Sequential(Stateful()).state_dict())
