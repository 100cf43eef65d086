import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from composer_ext.compat import attention
from composer_ext.compat.dispatch import is_attention
from composer_ext.core.recompute.compiling import compile_apart


def test_cudnns_operation_takes_our_arguments_grouped_heads_and_a_gradient():
    query, key = (torch.empty(2, heads, 16, 8, device="meta", requires_grad=True) for heads in (4, 2))
    mixed = attention.cudnn_attention(query, key, key, 0.5)
    assert [part.shape for part in torch.autograd.grad(mixed.sum(), (query, key))] == [query.shape, key.shape]
    schema = torch.ops.aten._scaled_dot_product_cudnn_attention.default._schema
    names = [argument.name for argument in schema.arguments[3:7]]
    assert names == ["attn_bias", "compute_log_sumexp", "dropout_p", "is_causal"]


@pytest.mark.parametrize("window", [-1, 3])
def test_the_variable_length_operation_takes_our_arguments_and_keep_attention_knows_it(window):
    query, key = (torch.empty(2, 16, heads, 8, device="meta", requires_grad=True) for heads in (4, 2))
    mixed = attention.varlen_attention(
        query, key, key, torch.empty(5, dtype=torch.int32, device="meta"), window, 0, 0.5
    )
    assert [part.shape for part in torch.autograd.grad(mixed.sum(), (query, key))] == [query.shape, key.shape]
    operation = torch.ops.aten._flash_attention_forward.default
    names = [argument.name for argument in operation._schema.arguments[3:9]]
    assert names == ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    assert is_attention(operation)


def test_the_compiler_is_told_the_layout_that_the_kernel_gives():
    traced = []

    def record(graph, inputs):
        (call,) = (node for node in graph.graph.nodes if "cudnn" in str(node.target))
        traced.extend((call.args[0].meta["example_value"], call.meta["example_value"][0]))
        return graph

    query = torch.empty(2, 16, 4, 8, device="meta").transpose(1, 2)
    torch.compile(attention.cudnn_attention, backend=record, fullgraph=True)(query, query, query, None)
    assert traced[0].stride() == traced[1].stride()


@pytest.fixture
def cudnn_on_a_cpu():
    """Sums in place of attention, laid out as the kernels lay their results out."""

    def forward(query, key, value, *_, **__):
        results = torch.ops.aten._scaled_dot_product_cudnn_attention(*[query.to("meta")] * 3, None, True)
        others = (torch.zeros_like(it, device="cpu") if torch.is_tensor(it) else it for it in results[1:])
        return torch.empty_like(query).copy_(query + key + value), *others

    def backward(gradient, query, key, value, *_, **__):
        return tuple(torch.empty_like(part).copy_(gradient) for part in (query, key, value))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield


@pytest.mark.slow
def test_inductor_keeps_that_layout_inside_a_checkpoint(cudnn_on_a_cpu):
    def block(x):
        query, key, value = (part.transpose(1, 2) for part in x.unbind(2))
        return attention.cudnn_attention(query, key, value, None).transpose(1, 2).flatten(2).square()

    x = torch.randn(2, 16, 3, 4, 8, requires_grad=True)
    compiled = compile_apart(lambda x: checkpoint(block, x, use_reentrant=False), {"fullgraph": True})
    actual, expected = ((output, *torch.autograd.grad(output.sum(), x)) for output in (compiled(x), block(x)))
    torch.testing.assert_close(actual, expected)


def test_later_flash_is_offered_exactly_where_torch_has_it(monkeypatch):
    assert bool(attention.LATER_FLASH) == hasattr(torch.nn.attention, "activate_flash_attention_impl")
    for name, module in {"FA3": "flash_attn_interface", "FA4": "flash_attn.cute.interface"}.items():
        if name in attention.LATER_FLASH:
            monkeypatch.setitem(sys.modules, module, None)
            with pytest.raises(ImportError, match=module):
                attention.activate_later_flash(name)


def test_whether_the_cpus_fused_kernel_takes_grouped_heads():
    query, key = torch.randn(1, 4, 8, 8), torch.randn(1, 2, 8, 8)
    graph = make_fx(lambda q, k: functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True))
    assert ("flash_attention_for_cpu" in graph(query, key).code) == attention.CPU_TAKES_GROUPS
