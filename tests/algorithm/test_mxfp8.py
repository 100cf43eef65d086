"""The mxfp8 recipe of torchao and of the emulation, against the format's definition."""

import copy
import pickle

import pytest
import torch
from torch import nn

from composer_ext.compat.torchao_mx import rounded_to_mx
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.fp8.range_loss import RangeObserver, count_lost
from composer_ext.core.transform import transform
from composer_ext.train.config.load import load_config
from composer_ext.train.run import run
from tests.algorithm import mx_format
from tests.algorithm.numerics import HAS_MX_KERNELS, needs_mx_kernels
from tests.awkward import CASES
from tests.expect import raises, warns
from tests.planner.runs import planner_for
from tests.tiny import Tiny, algorithm, assert_identical, tokens
from tests.train.small import SMALL

BACKENDS = ["emulated", pytest.param("torchao", marks=needs_mx_kernels)]


@pytest.fixture(autouse=True)
def _blackwell(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", mx_format.blackwell_matmul)


def spread(rows, columns, orders=3):
    """Values of many sizes, so that the result depends on which of them share a scale."""
    return torch.randn(rows, columns) * 10 ** (orders * torch.randn(rows, columns) / 2)


def mx_layer(backend, plain):
    return load_backend(algorithm(backend, "mxfp8").options).convert(plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cast_is_the_formats(dtype):
    ties = ((mx_format.E4M3[1:] + mx_format.E4M3[:-1]) / 2).float()
    largest = torch.tensor([448, 450, 480, 511, 512, 1e-30, 1e30, 0])
    rows = [
        spread(64, 64),
        torch.stack([ties, -ties, torch.full_like(ties, 448)], 1).repeat(1, 22)[:, :64],
        largest[:, None] * torch.logspace(0, -6, 32).repeat(2),
    ]
    values = torch.cat(rows).to(dtype)
    assert torch.equal(rounded_to_mx(values).double(), mx_format.rounded(values))


def test_the_scale_is_the_standards_example_unless_that_would_clip():
    values = spread(256, 32)
    example = mx_format.rounded(values, mx_format.scale_of_section_6_3)
    clips = torch.frexp(values.abs().amax(1)).mantissa > 1.75 / 2
    assert clips.any() and torch.equal(rounded_to_mx(values).double()[~clips], example[~clips])
    assert (rounded_to_mx(values).abs().amax(1) > example.abs().amax(1))[clips].any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_so(value):
    values = torch.ones(2, 32)
    values[0, 3] = value
    assert rounded_to_mx(values).isfinite().all(1).tolist() == [False, True]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("count", [1, 45, 160])
def test_forward_and_backward_are_the_formats_at_any_token_count(backend, count):
    # bf16 holds these values, and the kernels give their results in it.
    wide, weight, gradient = (spread(*shape).bfloat16().float() for shape in ((count, 320), (96, 160), (96, count)))
    x, gradient = wide[:, ::2].requires_grad_(), gradient.T  # Neither is contiguous.
    plain = nn.Linear(160, 96, bias=False)
    plain.weight.data = weight
    output = mx_layer(backend, plain)(x[None])[0]
    output.backward(gradient)
    expected = mx_format.linear(x, weight, gradient)
    for actual, wanted in zip((output, x.grad, plain.weight.grad), expected, strict=True):
        if backend == "torchao":
            assert torch.equal(actual, wanted.bfloat16().float())
        else:
            assert ((actual - wanted).norm(dim=1) <= 1e-6 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_autocast_the_layer_has_the_dtypes_and_the_bias_of_a_plain_one(backend):
    plain, x = nn.Linear(32, 64), torch.randn(3, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        output = mx_layer(backend, plain)(x)
    output.sum().backward()
    product = mx_format.rounded(x.bfloat16()) @ mx_format.rounded(plain.weight.bfloat16()).T
    torch.testing.assert_close(output, product.bfloat16() + plain.bias.bfloat16())
    assert x.grad.dtype == plain.weight.grad.dtype == torch.float32 and (plain.bias.grad == 3).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_keeps_its_parameters_and_keys_and_can_be_copied(backend):
    model = Tiny()
    model.model.blocks[0].narrow = nn.Linear(48, 32)
    before = model.state_dict(keep_vars=True)
    applied = transform(model, algorithm(backend, "mxfp8", targets="none").options)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert len(applied.layers) == 12 and "32" in applied.conversion.skipped["model.blocks.0.narrow"]
    layer, x = model.model.blocks[0].attn.qkv, torch.randn(5, 32)
    assert all(torch.equal(twin(x), layer(x)) for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))))


@needs_mx_kernels
@pytest.mark.parametrize("name", ["lora", "odd_token_count_and_last_short_batch"])
def test_checkpointing_changes_no_bit_on_torchaos_own_path(name):
    expected = CASES[name](algorithm("torchao", "mxfp8", targets="none"))
    for settings in ({}, {"reentrant": True}, {"keep": "matmuls", "offload": True}):
        assert_identical(CASES[name](algorithm("torchao", "mxfp8", **settings)), expected)


@pytest.mark.skipif(HAS_MX_KERNELS, reason="this torchao has the MXFP8 layer")
def test_a_torchao_without_the_recipe_is_refused():
    with raises("recipe-unavailable", naming="mxfp8"):
        transform(Tiny(), algorithm("torchao", "mxfp8").options)


@needs_mx_kernels
def test_a_gpu_without_torchaos_casts_is_reported(monkeypatch):
    from composer_ext.compat import torchao_mx_kernels

    monkeypatch.setattr(torchao_mx_kernels, "HAS_CAST_KERNELS", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with warns("mx-casts-missing"):
        load_backend(algorithm("torchao", "mxfp8").options)


@pytest.mark.parametrize("size", [1, 1e-37])
def test_the_monitor_counts_what_the_format_loses(size):
    values = torch.randn(64, 96) * 10 ** (-7 * torch.rand(64, 96)) * size
    flushed = int(((mx_format.rounded(values) == 0) & (values != 0)).sum())
    assert flushed and count_lost(values, "mxfp8", torch.float8_e4m3fn, None).tolist() == [flushed, 0, 64 * 96]


def test_the_monitor_sees_every_layers_input_weight_and_gradient():
    model, batch = Tiny(), tokens(2)
    applied = transform(model, algorithm("emulated", "mxfp8").options)
    model.model.blocks[0].attn.qkv.weight.data[:5, 0] = 1e-9
    observer = RangeObserver(applied.layers, applied.backend, torch.device("cpu"))
    applied.forward_backward(lambda: model.loss(model(batch), batch))
    assert (observer.counts[..., 2] > 0).all() and observer.counts[0, 1].tolist() == [5, 0, 96 * 32]


def test_the_train_script_plans_and_runs_it():
    settings = "algorithms.fp8_ckpt={fp8: {backend: emulated, recipe: mxfp8}, budget: 1GiB}"
    assert run(load_config("quickstart", [*SMALL, settings])).state.timestamp.batch == 4


@needs_mx_kernels
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_planner_traces_torchaos_own_path_without_a_gpu(compile, monkeypatch):
    monkeypatch.undo()  # Fake tensors need no stand-in.
    fp8 = "{backend: torchao, recipe: mxfp8, exclude: [attn, up_proj]}"
    planner = planner_for(f"algorithms.fp8_ckpt={{fp8: {fp8}, compile: {compile}}}", "model.n_layers=2", gpu="b200")
    kept, recomputed = planner.without_a_plan("none"), planner.without_a_plan("all")
    assert kept.recompute_fraction == 0 < recomputed.recompute_fraction
