"""MPT on each attention kernel: on a GPU the real one, elsewhere a statement of what it promises."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from composer_ext.core.recompute.keep import is_kept
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models import attention, flash
from composer_ext.train.models.attention import AttentionInputs, kernel_for
from composer_ext.train.models.attention_choice import attention_variants
from composer_ext.train.models.block import Attention
from composer_ext.train.models.positions import rotary_tables, rotate
from tests.train.models.kernels import FLASH_ATTN, H100, as_on_a_gpu, on_machine
from tests.train.models.small import GROUPED, SIZES, gradients, mpt, tokens, with_documents

CASES = {
    "plain": {"clip_qkv": 1},
    "grouped, rotary": GROUPED | {"rope": True, "qk_ln": True, "softmax_scale": 0.9},
    "alibi, documents": {"alibi": True, "alibi_bias_max": 3, "attn_uses_sequence_id": True},
    "grouped, documents": GROUPED | {"attn_uses_sequence_id": True, "fused_qkv": False},
    "grouped, window": GROUPED | {"sliding_window_size": 2},
    "window, documents": {"sliding_window_size": 2, "attn_uses_sequence_id": True},
    "window, cap": {"sliding_window_size": 1, "attn_logit_softcapping": 0.5},
}


def flat_gradients(model, device="cpu"):
    batch = {key: value.to(device) for key, value in with_documents(tokens()).items()}
    return torch.cat([value.flatten() for value in gradients(model, model(batch)["loss"]).values()])


@pytest.mark.parametrize(
    ("asked", "kernel", "case"),
    [
        *(("flash", "FA2", case) for case in CASES),
        *((asked, kernel, "grouped, rotary") for asked, kernel in [("auto", "cudnn"), ("torch", "grouped_sdpa")]),
        ("cudnn", "cudnn", "plain"),
        *(("auto", "varlen", case) for case in ("grouped, documents", "grouped, window", "window, documents")),
    ],
)
def test_each_kernel_is_asked_for_what_plain_sdpa_computes(asked, kernel, case, monkeypatch):
    on_machine(monkeypatch, H100 if kernel == "FA2" else replace(H100, flash=None))
    model = mpt(attn_config=CASES[case] | {"attn_impl": asked})
    expected = flat_gradients(model)  # On a CPU, whatever was chosen.
    with as_on_a_gpu(monkeypatch) as ran:
        actual = flat_gradients(model)
    assert ran == {kernel}
    assert (actual - expected).norm() / expected.norm() < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_every_kernel_here_computes_what_sdpa_does_in_fp32(case, compiled):
    for (override,) in attention_variants(MPTConfig(**SIZES, attn_config=CASES[case])).values():
        model = mpt(attn_config=CASES[case] | {"attn_impl": override.partition("=")[2]}).cuda()
        expected = flat_gradients(model, "cuda")
        torch.compiler.reset()
        for block in model.model.transformer.blocks if compiled else ():
            block.compile()
        with torch.autocast("cuda", torch.bfloat16):
            actual = flat_gradients(model, "cuda")
        assert (actual - expected).norm() / expected.norm() < 0.04, override


def test_a_batch_that_the_chosen_kernel_cannot_take_gets_plain_sdpa(monkeypatch):
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    assert kernel_for("cudnn", gpu, torch.bfloat16, 2) == "cudnn"
    for batch in [(cpu, torch.bfloat16, 2), (gpu, torch.float32, 2), (gpu, torch.bfloat16, 1)]:
        assert kernel_for("cudnn", *batch) == "sdpa"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert [kernel_for(kernel, gpu, torch.float16, 2) for kernel in ("cudnn", "FA2")] == ["sdpa", "FA2"]


class Watch(TorchDispatchMode):
    """The attention operations that ran, and the bytes that other operations wrote, matmuls aside."""

    def __init__(self):
        super().__init__()
        self.attention, self.written = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if "attention" in name:
            self.attention.append(operation)
        elif not (operation.is_view or name in ("mm", "_unsafe_view", "empty")):
            self.written[name] = self.written.get(name, 0) + result.nbytes
        return result


def attention_on_meta(**keys):
    """cuDNN's operation has shapes and strides there, and a backward."""
    with torch.device("meta"):
        layer = Attention(MPTConfig(**SIZES, no_bias=True, attn_config=keys)).bfloat16()
        return layer, torch.empty(2, 24, 48, dtype=torch.bfloat16, requires_grad=True)


def test_the_recompute_runs_cudnn_too_and_keep_attention_knows_it():
    layer, x = attention_on_meta(**GROUPED)
    with Watch() as watch:
        checkpoint(layer, x, AttentionInputs("cudnn"), use_reentrant=True).sum().backward()
    forward, recompute, _ = watch.attention
    assert forward is recompute and "cudnn" in str(forward)
    assert is_kept("attention", forward)


@pytest.mark.parametrize(("kernel", "named"), [("cudnn", "cudnn"), ("FA3", "flash")])
def test_a_compiled_block_holds_the_kernel_with_no_break(kernel, named):
    layer, x = attention_on_meta()
    run = layer  # The compiler can't recompute a random operation, as cuDNN's is, on meta.
    if kernel == "FA3":  # It runs as SDPA's flash backend, which a CPU has too.
        layer, x = layer.to_empty(device="cpu"), torch.zeros_like(x, device="cpu").requires_grad_()
        run = partial(checkpoint, layer, use_reentrant=False)
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: run(x, AttentionInputs(kernel)),
        fullgraph=True,
        backend=aot_autograd(fw_compiler=record),
    )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        compiled(x).sum().backward()
    assert [f"_scaled_dot_product_{named}_attention" in code for code in graphs] == [True, True]


@pytest.mark.parametrize("keys", [{}, GROUPED], ids=["multi-head", "grouped"])
def test_the_only_copy_around_attention_joins_the_three_gradients(keys, monkeypatch):
    layer, x = attention_on_meta(**keys)
    # As the kernel does, and torch 2.7's shape function does not: the output is laid out as the query is.
    real = attention.cudnn_attention
    monkeypatch.setattr(attention, "cudnn_attention", lambda *args: AsTheQuery.apply(real(*args)))
    upstream = torch.empty_like(x)
    with Watch() as watch:
        torch.autograd.grad(layer(x, AttentionInputs("cudnn")), x, upstream)
    assert watch.written == {"cat": 2 * 24 * layer.Wqkv.out_features * 2}


class AsTheQuery(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mixed):
        return torch.empty(mixed.transpose(1, 2).shape, dtype=mixed.dtype, device="meta").transpose(1, 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_flash_attn_gets_the_projection_itself_so_that_nothing_is_joined(monkeypatch):
    on_machine(monkeypatch)
    monkeypatch.setattr(FLASH_ATTN, "flash_attn_qkvpacked_func", lambda qkv, **keywords: Packed.apply(qkv))
    layer, x = attention_on_meta()
    upstream = torch.empty_like(x)
    with Watch() as watch:
        torch.autograd.grad(layer(x, AttentionInputs("FA2")), x, upstream)
    assert watch.written == {}


class Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, qkv):
        ctx.shape = qkv.shape
        return torch.empty(qkv[:, :, 0].shape, dtype=qkv.dtype, device="meta")

    @staticmethod
    def backward(ctx, gradient):
        return torch.empty(ctx.shape, dtype=gradient.dtype, device="meta")


@pytest.mark.parametrize("kind", ["original", "xpos"])
def test_the_eager_rotation_and_its_gradient_are_a_product_of_complex_numbers(kind):
    config = MPTConfig(**SIZES, attn_config={"rope": True, "rope_dail_config": {"type": kind, "xpos_scale_base": 8}})
    table = rotary_tables(config, torch.arange(24)[None])[0]
    x, upstream = torch.randn(2, 24, 3, 6, 8)[:, :, 1].requires_grad_(), torch.randn(2, 24, 6, 8)
    product = torch.complex(*x.chunk(2, -1)) * torch.complex(*table)
    results = [
        (y, torch.autograd.grad(y, x, upstream))
        for y in (rotate(x, table), torch.cat((product.real, product.imag), -1))
    ]
    torch.testing.assert_close(*results)


def test_document_boundaries_come_in_few_shapes():
    found = [flash.document_starts(torch.arange(120).view(2, 60) // length) for length in range(1, 61)]
    assert {len(starts) for starts in found} == {33, 65, 129}
    assert found[49].tolist() == [0, 50, 60, 100] + [120] * 29
