"""What each way of checkpointing recomputes, and the memory that this buys."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from composer_ext.core.recompute.keep import Keeper
from composer_ext.core.transform import transform
from tests.algorithm.numerics import EMULATED, REAL
from tests.expect import warns
from tests.memory import peak_bytes
from tests.tiny import QUICK_COMPILE, Block, Tiny, algorithm, assert_identical, tokens, train

WAYS = [{"targets": "none"}, {"keep": "matmuls"}, {"keep": "attention"}, {}]
WIDTH, DEPTH, TOKENS = 32, 8, 4 * 64
COMPILED = pytest.mark.parametrize("compile", [False, QUICK_COMPILE], ids=["eager", "compiled"])


def warm_step(backend="none", recipe="tensorwise", **settings):
    model = Tiny(WIDTH, DEPTH, dropout=0)
    applied = transform(model, algorithm(backend, recipe, **settings).options)
    batch = tokens(4, 64)

    def step():
        applied.forward_backward(lambda: model.loss(model(batch), batch))

    step()
    return step


def work(step):
    """Matmul FLOPs and attention forwards that really ran. The profiler sees inside compiled graphs."""
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiler:
        step()
    events = profiler.events()
    flops = sum(event.flops for event in events if event.name in ("aten::mm", "aten::addmm"))
    return flops, sum(event.name == "aten::_scaled_dot_product_flash_attention_for_cpu" for event in events)


@COMPILED
@pytest.mark.parametrize("backend", ["none", pytest.param("emulated", marks=pytest.mark.slow)])
def test_peak_memory_falls_with_each_way(backend, compile):
    peaks = [peak_bytes(warm_step(backend, compile=compile, **way)) for way in WAYS]
    assert all(more > less for more, less in pairwise(peaks)), peaks


class Counting(torch.utils._python_dispatch.TorchDispatchMode):
    """Beneath every other mode, so it sees only what is really computed."""

    flops = attentions = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        self.attentions += operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return operation(*args, **(kwargs or {}))


def eager_work(step):
    """The profiler would also count an operation whose kept output is handed back."""
    with Counting() as counting:
        step()
    return counting.flops, counting.attentions


# In units of 2 x tokens x width squared, a block's matmuls are 3 (qkv), 1, 4 and 4. No recompute needs the last.
@pytest.mark.parametrize(
    ("settings", "units", "attentions"),
    [
        ({}, 8 * DEPTH, DEPTH),
        ({"keep": "attention"}, 8 * DEPTH, 0),
        ({"keep": "matmuls"}, 0, 0),
        ({"keep": {"matmuls": "first-1", "attention": 1}}, 8 * (DEPTH - 1), DEPTH - 2),
        ({"targets": "last-1"}, 8, 1),
        ({"targets": {"block": 0, "ffn": "range-1-3"}}, 8 + 2 * 4, 1),
    ],
)
@COMPILED
def test_what_is_recomputed(compile, settings, units, attentions):
    plain, checkpointed = (
        eager_work(warm_step(targets="none")),
        (work if compile else eager_work)(warm_step(compile=compile, **settings)),
    )
    assert (checkpointed[0] - plain[0], checkpointed[1] - plain[1]) == (units * 2 * TOKENS * WIDTH**2, attentions)


@pytest.mark.parametrize(("keep", "units", "attentions"), [("nothing", 12, 1), ("attention", 12, 0), ("matmuls", 0, 0)])
def test_what_the_reentrant_checkpoint_recomputes(keep, units, attentions):
    plain, checkpointed = eager_work(warm_step(targets="none")), eager_work(warm_step(reentrant=True, keep=keep))
    assert checkpointed[0] - plain[0] == DEPTH * units * 2 * TOKENS * WIDTH**2
    assert checkpointed[1] - plain[1] == DEPTH * attentions


def test_the_compilers_memory_budget_lies_between_all_and_nothing():
    def peak(**settings):
        return peak_bytes(warm_step(compile=QUICK_COMPILE, **settings))

    assert peak(targets="none") > peak(targets="none", activation_memory_budget=0.4) > peak()


class InPlace(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.ffn[1] = nn.ReLU(inplace=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block", [Block, InPlace])
def test_keeping_matmuls_changes_no_bit(block, reentrant):
    actual = train(algorithm(keep="matmuls", reentrant=reentrant, offload=True), Tiny(block=block))
    assert_identical(actual, train(algorithm(targets="none"), Tiny(block=block)))


@pytest.mark.parametrize(("backend", "recipe"), [*EMULATED[1:], *REAL])
def test_keeping_fp8_matmuls_changes_no_bit_on_any_recipe(backend, recipe):
    expected = train(algorithm(backend, recipe, targets="none"), max_duration="1ba")
    for reentrant in (False, True):
        settings = {"keep": "matmuls", "reentrant": reentrant, "offload": True}
        assert_identical(train(algorithm(backend, recipe, **settings), max_duration="1ba"), expected)


def test_skipping_a_random_operation_leaves_later_random_numbers_alone():
    """As attention with dropout does on a GPU."""

    @torch.library.custom_op("flash_attn_stand_in::_flash_attn_forward", mutates_args=())
    def attention(x: torch.Tensor) -> torch.Tensor:
        return x * torch.rand_like(x)

    keeper, results = Keeper("attention"), []
    for _ in range(2):
        torch.manual_seed(0)
        with keeper:
            results.append(F.dropout(attention(torch.ones(64)), 0.5))
        if len(results) == 1:
            assert len(keeper.entries) == 1
            keeper.finish_forward(results, offload=None)
    assert torch.equal(*results) and not keeper.entries


@COMPILED
def test_attention_that_cannot_be_kept_is_reported(compile):
    class NoAttention(Block):
        def forward(self, x):
            return x + self.ffn(x)

    with warns("nothing-kept", naming="NoAttention"):
        train(algorithm("none", keep="attention", compile=compile), Tiny(block=NoAttention), max_duration="1ba")


@pytest.mark.parametrize(
    "settings", [{}, {"reentrant": True}, {"compile": QUICK_COMPILE}], ids=["eager", "reentrant", "compiled"]
)
@pytest.mark.parametrize("offload", [False, True])
def test_offloading_lets_go_of_the_blocks_inputs(settings, offload):
    model, inputs = Tiny(), []
    transform(model, algorithm("none", offload=offload, **settings).options)
    watch = torch.multiprocessing.reductions.StorageWeakRef
    model.model.blocks[1].register_forward_pre_hook(lambda _, args: inputs.append(watch(args[0].untyped_storage())))
    loss = model.loss(model(tokens(2)), tokens(2))
    assert inputs[0].expired() == offload
    loss.backward()
    assert inputs[0].expired()
