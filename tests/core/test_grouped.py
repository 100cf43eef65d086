"""Grouped matmuls: the groups, the casts, and the layouts that torch's GPU kernels require."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torchao.prototype.mx_formats.utils import to_blocked

from composer_ext.compat import grouped_mm as kernels
from composer_ext.compat.dispatch import TorchDispatchMode
from composer_ext.core.fp8 import torchao_grouped_mx
from composer_ext.core.fp8.backend import Switch
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.fp8.torchao_grouped import TorchaoGroupedMatmul, emulated_rowwise_product, rowwise_product
from composer_ext.core.fp8.torchao_grouped_mx import KERNEL_TILE, emulated_mx_product, mx_product
from composer_ext.core.grouped.groups import combine, sort_into_groups, spread
from composer_ext.core.grouped.matmul import GroupedMatmul
from composer_ext.core.transform import transform
from tests.mixtures import mixture
from tests.tiny import algorithm

KERNELS = {
    "bf16": GroupedMatmul(),
    "rowwise": TorchaoGroupedMatmul(Switch(), "rowwise", 16, emulated_rowwise_product, rowwise_product),
    "mxfp8": TorchaoGroupedMatmul(Switch(), "mxfp8", KERNEL_TILE, emulated_mx_product, mx_product),
}


@pytest.mark.parametrize(
    ("tokens", "top_k", "used", "tile"), [(1, 1, 1, 16), (32, 1, 1, 16), (37, 3, 5, 32), (64, 2, 7, 1)]
)
def test_each_slot_has_a_row_in_its_experts_group_and_the_rest_are_zeros(tokens, top_k, used, tile):
    torch.manual_seed(0)
    choices, x = torch.randint(used, (tokens, top_k)), torch.randn(tokens, 3, dtype=torch.float64, requires_grad=True)
    groups = sort_into_groups(choices, 7, tile)
    sizes, rows = groups.ends.diff(prepend=torch.zeros(1, dtype=torch.int32)), spread(x, groups)
    assert (sizes > 0).all() and not (sizes % tile).any() and sizes.sum() == len(rows) <= tokens * top_k + 7 * tile
    assert torch.equal(groups.expert_of_row()[groups.row_of_slot], choices)
    assert torch.equal(rows[groups.row_of_slot], x[:, None].expand(-1, top_k, -1))
    assert rows.any(1).sum() == tokens * top_k
    weights = torch.rand(tokens, top_k, dtype=torch.float64, requires_grad=True)
    torch.autograd.gradcheck(lambda x, w: combine(spread(x, groups).cos(), w, groups), (x, weights), fast_mode=True)


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_an_emulated_expert_is_the_backends_own_dense_layer(recipe):
    torch.manual_seed(0)
    backend = load_backend(algorithm("emulated", recipe).options)
    layers, x = [nn.Linear(64, 32, bias=False) for _ in range(2)], torch.randn(64, 64, requires_grad=True)
    groups = sort_into_groups(torch.ones(64, 1, dtype=torch.int64), 2, backend.grouped_matmul().tile)
    rows = backend.grouped_matmul()(nn.Module(), spread(x, groups), [layer.weight for layer in layers], groups)
    outputs, gradient = (rows[groups.row_of_slot[:, 0]], backend.convert(layers[1])(x)), torch.randn(64, 32)
    grouped, dense = ((y, *torch.autograd.grad(y, (x, layers[1].weight), gradient)) for y in outputs)
    torch.testing.assert_close(grouped, dense, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="this torch has no meta functions for its grouped kernels")
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("transposed", [False, True])
def test_torchs_own_checks_accept_the_operands_of_all_three_products(name, transposed, monkeypatch):
    """At gpt-oss's widths, which are no multiples of 128."""

    def scaled(left, right, *rest):
        return kernels.fp8_kernel(left.contiguous(), right.contiguous(), *rest)

    monkeypatch.setattr("composer_ext.core.grouped.matmul.grouped_mm", kernels.bf16_kernel)
    for module in ("torchao_grouped", "torchao_grouped_mx"):
        monkeypatch.setattr(f"composer_ext.core.fp8.{module}.scaled_grouped_mm", scaled)
    with FakeTensorMode(), Launches() as launches:
        groups = sort_into_groups(torch.zeros(1001, 4, dtype=torch.int64), 32, KERNELS[name].tile)
        rows = torch.empty(len(groups.slot_of_row), 2880, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty((32, 2880, 5760) if transposed else (32, 5760, 2880), requires_grad=True)
        output = KERNELS[name](nn.Module(), rows, [weight.mT if transposed else weight], groups)
        output.backward(torch.empty_like(output))
    assert launches.counts["aten._grouped_mm" if name == "bf16" else "aten._scaled_grouped_mm"] == 3
    assert weight.grad.shape == weight.shape


def hopper_kernel(left, right, left_scales, right_scales, ends, out_dtype, use_fast_accum):
    """`torch._scaled_grouped_mm` with row scales, from its definition."""
    assert left.stride(-1) == right.stride(-2) == 1 and not (ends % 16).any()
    groups = list(enumerate(slice(*bounds) for bounds in pairwise([0, *ends.tolist()])))
    left, right = left.float(), right.float()
    if right.dim() == 3:
        parts = [left[rows] @ right[at] * left_scales[rows, None] * right_scales[at] for at, rows in groups]
        return torch.cat(parts).to(out_dtype)
    scales = left_scales.view(len(ends), -1, 1) * right_scales.view(len(ends), 1, -1)
    return (torch.stack([left[:, rows] @ right[rows] for _, rows in groups]) * scales).to(out_dtype)


def test_the_start_up_check_passes_a_right_kernel_and_catches_a_wrong_one(monkeypatch):
    monkeypatch.setattr(kernels, "has_rowwise_kernel", lambda *_: True)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", hopper_kernel)
    assert not KERNELS["rowwise"].difference(torch.device("cpu"))
    monkeypatch.setattr(torch, "_scaled_grouped_mm", lambda a, b, s, *r, **k: hopper_kernel(a, b, s.roll(1), *r, **k))
    assert "differs" in KERNELS["rowwise"].difference(torch.device("cpu"))


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="this torch has no FP8 matmul with row scales on a CPU")
def test_where_there_is_no_grouped_kernel_torchs_plain_one_gives_the_same():
    assert not KERNELS["rowwise"].difference(torch.device("cpu"))


def test_mx_scales_lie_as_torchao_lays_out_each_group(monkeypatch):
    given = []
    monkeypatch.setattr(
        torchao_grouped_mx, "scaled_grouped_mm", lambda *arguments: given.append(arguments) or arguments[0]
    )
    torch.manual_seed(0)
    ends, groups = torch.tensor([128, 384, 512], dtype=torch.int32), [slice(0, 128), slice(128, 384), slice(384, 512)]
    rows, weights = (torch.randn(shape) * torch.randn(shape).mul(9).exp2() for shape in ((512, 160), (3, 96, 160)))

    def blocked(matrices):
        return torch.cat([to_blocked(torchao_grouped_mx.cast_to_mx(matrix)[1]) for matrix in matrices])

    mx_product(rows, weights, ends)
    mx_product(rows.T, rows.T[:96], ends)
    expected = [[rows[it] for it in groups], weights, [rows[it].T for it in groups], [rows[it, :96].T for it in groups]]
    for scales, matrices in zip((*given[0][2:4], *given[1][2:4]), expected, strict=True):
        assert torch.equal(scales.flatten(), blocked(matrices))


class Launches(TorchDispatchMode):
    """Counts the operations that are not views."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and operation.namespace != "prim":
            self.counts[str(operation.overloadpacket)] += 1
        return operation(*args, **(kwargs or {}))


def launches(experts):
    """Of one layer's forward and backward. On meta, reading a value on the host would fail."""
    with torch.device("meta"):
        model = mixture("qwen3_moe", experts=experts, num_hidden_layers=1).bfloat16()
        transform(model, algorithm("torchao", targets="none").options)
        x = torch.empty(1, 64, 32, dtype=torch.bfloat16, requires_grad=True)
    layer = model.model.layers[0].mlp
    with Launches() as counted:
        output = layer(x)
        output = output[0] if isinstance(output, tuple) else output
        output.backward(torch.empty_like(output))
    assert all(parameter.grad is not None for parameter in layer.parameters())
    return counted.counts


def test_launches_do_not_grow_with_the_experts_and_the_host_reads_nothing():
    few = launches(4)
    assert few == launches(128) and few["composer_ext.scaled_grouped_mm"] == 6


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_on_a_gpu_the_kernels_equal_the_emulation(recipe):
    if recipe == "mxfp8" and torch.cuda.get_device_capability()[0] != 10:
        pytest.skip("MXFP8 needs a Blackwell GPU")
    assert not KERNELS[recipe].difference(torch.device("cuda"))
