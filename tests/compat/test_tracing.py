"""What the planner relies on in torch's private names."""

import pytest
import torch
from torch.nn import functional

from composer_ext.compat import tracing


class Watch(tracing.CompilableMode):
    def __init__(self):
        super().__init__()
        self.operations, self.flops = [], 0

    @torch.compiler.disable
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operations.append(func.overloadpacket)
        self.flops += tracing.count_flops(func.overloadpacket, args, kwargs or {}, result)
        return result


def test_a_fake_tensor_has_a_size_and_no_value():
    with tracing.FakeTensorMode():
        tensor = torch.empty(2**40)
        assert isinstance(tensor, tracing.FakeTensor)
        assert tensor.untyped_storage().nbytes() == 2**42
        with tracing.without_dispatch_modes():
            assert torch.arange(2).tolist() == [0, 1]
        with pytest.raises(tracing.DataDependentOutputException):
            tensor.sum().item()
    with Watch() as watch:
        torch.ones(()).item()
    assert tracing.READ_NUMBER in watch.operations


def test_views_writes_and_trees():
    tensor = torch.ones(2)
    assert (tracing.is_view(tensor[:1]), tracing.is_view(tensor)) == (True, False)
    assert [tracing.writes_in_place(op) for op in (tracing.aten.add_.Tensor, tracing.aten.add.Tensor)] == [True, False]
    leaves, structure = tracing.tree_flatten(tracing.tree_map_only(int, str, {"a": [1, None]}))
    assert tracing.tree_unflatten(leaves, structure) == {"a": ["1", None]}


@pytest.mark.parametrize(("causal", "share"), [(False, 1), (True, 0.5)])
def test_attention_is_counted_forward_and_backward(causal, share):
    product = 2 * 3 * 16 * 16 * 8
    with tracing.FakeTensorMode(), Watch() as watch:
        x = torch.empty(1, 3, 16, 8, requires_grad=True)
        output = functional.scaled_dot_product_attention(x, x, x, is_causal=causal)
        assert watch.flops == 2 * product * share
        output.sum().backward()
    assert watch.flops == 7 * product * share


def test_torchaos_fp8_matmuls_are_counted():
    from torchao.float8 import convert_to_float8_training

    with tracing.FakeTensorMode():
        layer = convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(32, 48, bias=False)))

        class Parts(Watch):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if any(kind not in (tracing.FakeTensor, torch.Tensor) for kind in types):
                    return NotImplemented
                return super().__torch_dispatch__(func, types, args, kwargs)

        with Parts() as watch:
            layer(torch.empty(16, 32))
    assert tracing.FP8_MATMUL in watch.operations
    assert watch.flops == 2 * 16 * 32 * 48


def test_the_compiler_partitions_under_our_mode_and_its_random_operations_run():
    targets = []

    class Runner(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            targets.append(target)
            return tracing.call_without_rng_state(target, args, kwargs)

    def backend(graph, inputs):
        def compiler(part, _):
            return tracing.boxed(lambda arguments: Runner(part).boxed_run(arguments))

        return tracing.partitioning(compiler, decompose=True)(graph, tracing.for_compiler(inputs))

    def noisy(x):
        return (x * torch.rand_like(x)).sin().to(torch.bfloat16)

    compiled = torch.compile(
        lambda x: torch.utils.checkpoint.checkpoint(noisy, x, use_reentrant=False), backend=backend, dynamic=False
    )
    with tracing.FakeTensorMode(allow_non_fake_inputs=True), Watch():
        x = torch.empty(4, requires_grad=True)
        compiled(x).sum().backward()
    torch.compiler.reset()
    assert x.grad.shape == (4,)
    assert {tracing.run_and_save_rng_state, tracing.run_with_rng_state} <= {*targets}
    operators = {operator.overloadpacket for operator in map(tracing.as_operator, targets) if operator}
    assert {tracing.COMPILED_CAST, tracing.aten.sin, tracing.aten.cos} <= operators
