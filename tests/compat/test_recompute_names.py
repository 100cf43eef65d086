"""The private names of torch and transformers that checkpointing relies on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from transformers.modeling_outputs import BaseModelOutput

from composer_ext.compat import autograd, compiler, dispatch, other_checkpoints
from composer_ext.compat.autograd import leaf_of, write_count
from composer_ext.compat.containers import tree_map
from composer_ext.compat.modules import MACHINERY, substituted, tensor_tables
from tests.awkward import llama
from tests.tiny import QUICK_COMPILE, tokens

aten = torch.ops.aten


def test_a_module_runs_on_substitutes_and_gets_its_own_back_after_an_error():
    norm = nn.BatchNorm1d(2).eval()
    own = norm.state_dict(keep_vars=True)
    others = {(norm, "weight"): torch.full((2,), 3.0), (norm, "running_mean"): torch.full((2,), -1.0)}
    with pytest.raises(ZeroDivisionError), substituted(others):
        torch.testing.assert_close(norm(torch.ones(1, 2)), torch.full((1, 2), 6.0), rtol=1e-4, atol=0)
        raise ZeroDivisionError
    assert all(tensor is own[name] for name, tensor in norm.state_dict(keep_vars=True).items())


def test_a_modules_tables_are_its_own_and_its_machinery_is_not_its_state():
    norm = nn.BatchNorm1d(2)
    parameters, buffers = tensor_tables(norm)
    parameters["weight"], buffers["running_mean"] = "weight", "mean"
    assert (norm.weight, norm.running_mean) == ("weight", "mean")
    layer = nn.Linear(2, 2)
    layer.compile()
    assert vars(layer).keys() - MACHINERY == {"training", "in_features", "out_features"}


def test_a_view_of_a_parameter_is_told_from_what_is_computed_from_it():
    weight = nn.Parameter(torch.ones(4))
    assert autograd.is_view_of_parameter(weight.split(2)[0].view(1, 2))
    assert not autograd.is_view_of_parameter(weight * 2)


def test_gradient_hooks_are_seen_and_run_once_when_attached_again():
    weight = torch.ones(2, requires_grad=True)
    assert not autograd.has_gradient_hooks(weight)
    weight.register_hook(lambda gradient: gradient * 2)
    assert autograd.has_gradient_hooks(weight)
    autograd.reattach_gradient_hooks(weight)
    weight.sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_write_through_a_view_is_counted():
    tensor = torch.zeros(2)
    before = write_count(tensor)
    tensor.detach()[0] = 1
    assert write_count(tensor) > before
    with torch.inference_mode():
        assert write_count(torch.zeros(2)) == 0


def test_only_a_leafs_node_has_a_leaf():
    leaf = torch.ones(2, requires_grad=True)
    node = (leaf * torch.ones(2)).grad_fn
    (first, _), (second, _) = node.next_functions
    assert leaf_of(first) is leaf and leaf_of(second) is None and leaf_of(node) is None


def test_hugging_faces_outputs_are_containers():
    output = tree_map(torch.neg, BaseModelOutput(last_hidden_state=torch.ones(())))
    assert type(output) is BaseModelOutput and output.last_hidden_state == -1


def test_attention_matmuls_and_writes_are_recognised_as_they_run():
    seen = []

    class Watch(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **(kwargs or {}))

    x = torch.ones(1, 1, 4, 4, requires_grad=True)
    with Watch():
        F.linear(F.scaled_dot_product_attention(x, x, x), x[0, 0]).add_(1)
    tests = dispatch.is_attention, dispatch.is_matmul, dispatch.writes_in_place
    assert [sum(map(test, seen)) for test in tests] == [1, 1, 1]


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_each_attention_kernel_of_cuda_is_recognised_and_its_backward_is_not(kernel):
    name = f"_scaled_dot_product_{kernel}_attention"
    assert dispatch.is_attention(getattr(aten, name).default)
    assert not dispatch.is_attention(getattr(aten, f"{name}_backward").default)


def test_torchs_variable_length_attention_is_recognised():
    pytest.importorskip("torch.nn.attention.varlen", reason="this torch has no variable-length attention")
    assert dispatch.is_attention(torch.ops.torch_attn._varlen_attn.default)


def test_the_compiler_raises_at_a_graph_break_and_at_its_limit_of_graphs():
    with pytest.raises(compiler.GraphBreak):
        torch.compile(lambda x: print(x + 1), backend="eager", fullgraph=True)(torch.ones(1))
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with compiler.graph_limit(1):
        compiled(torch.ones(2))
        with pytest.raises(compiler.TooManyGraphs):
            compiled(torch.ones(3))


def test_a_budget_of_nothing_saves_only_the_inputs():
    def saved(share):
        torch.compiler.reset()
        x = torch.ones(8, 8, requires_grad=True)
        with compiler.activation_budget(share):
            output = torch.compile(lambda x: ((x @ x).sin() @ x).sin(), **QUICK_COMPILE)(x)
        return {tensor.data_ptr() for tensor in output.grad_fn.saved_tensors} - {x.data_ptr()}

    assert saved(1) and not saved(0)


@pytest.mark.slow
def test_inductor_can_be_made_to_draw_eager_random_numbers():
    def draw(function):
        torch.manual_seed(0)
        return function(torch.ones(64))

    compiled = compiler.eager_random_numbers()(torch.compile(lambda x: torch.rand_like(x)))
    assert torch.equal(draw(compiled), draw(torch.rand_like))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, offload_wrapper])
def test_torchs_wrappers_are_recognised(wrap):
    assert isinstance(wrap(nn.Identity()), other_checkpoints.ActivationWrapper)


def test_hugging_faces_checkpointing_is_recognised_and_stops():
    model, calls = llama().model.train(), []
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    model.gradient_checkpointing_enable()
    model(tokens(1)).logits.sum().backward()
    assert len(calls) == 2
    for module in filter(other_checkpoints.checkpoints_itself, model.modules()):
        other_checkpoints.stop_checkpointing_itself(module)
    model(tokens(1)).logits.sum().backward()
    assert len(calls) == 3


def test_a_kv_cache_is_recognised_and_so_are_the_blocks_that_have_filled_it():
    from transformers import DynamicCache

    blocks, cache = llama().model.model.layers, DynamicCache()
    cache.update(torch.ones(1, 1, 2, 16), torch.ones(1, 1, 2, 16), 0)
    assert other_checkpoints.is_kv_cache(cache) and not other_checkpoints.is_kv_cache({})
    assert [other_checkpoints.is_filled_for(cache, block) for block in blocks] == [True, False, False]


def test_eager_rounding_is_an_option_of_inductor_and_keeps_the_users_mode_and_options():
    keywords = compiler.with_eager_rounding({"mode": "reduce-overhead", "dynamic": False})
    assert keywords["options"]["emulate_precision_casts"] and keywords["options"]["triton.cudagraphs"]
    torch.compile(torch.neg, **keywords)  # It refuses an option that it does not know, or one beside a mode.
    given = {"options": {"emulate_precision_casts": False}}
    assert not compiler.with_eager_rounding(given)["options"]["emulate_precision_casts"]


def test_a_librarys_operation_is_told_from_torchs_and_from_one_that_declares_its_random_numbers():
    library = torch.library.Library("declares_or_not", "DEF")
    library.define("silent(Tensor x) -> Tensor")
    library.define("declared(Tensor x) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
    operations = torch.ops.declares_or_not
    assert dispatch.unmarked_custom_operation(operations.silent) is operations.silent.default
    assert not any(map(dispatch.unmarked_custom_operation, (operations.declared, aten.add.Tensor, torch.add)))
