"""A recompute sees what its forward saw and leaves no trace, or the run stops with the cause."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from composer_ext.core.transform import transform
from tests import stateful
from tests.expect import raises, warns
from tests.stateful import CASES, model
from tests.tiny import QUICK_COMPILE, Block, algorithm, assert_identical, tokens

MODES = pytest.mark.parametrize("reentrant", [False, True])


@pytest.mark.parametrize("backend", ["none", pytest.param("emulated", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_checkpointing_changes_no_bit(name, backend):
    expected = CASES[name](None if backend == "none" else algorithm(backend, targets="none"))
    for settings in ({}, {"reentrant": True}, {"keep": "matmuls", "offload": True}):
        assert_identical(CASES[name](algorithm(backend, **settings)), expected)


class Updates(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.attn.register_buffer("bias", torch.zeros(width))

    def forward(self, x):
        scores = (self.attn.out(x) + self.attn.bias).softmax(-1)
        self.attn.bias -= scores.detach().sum((0, 1))
        return x + scores


@pytest.mark.parametrize("settings", [{}, {"reentrant": True}])
def test_a_block_that_overwrites_a_buffer_is_checkpointed_eagerly(settings):
    with warns("checkpointed-eagerly", naming="Updates"):
        actual = stateful.train(algorithm("none", compile=QUICK_COMPILE, **settings), model(Updates))
    assert_identical(actual, stateful.train(None, model(Updates)))


class Assigns(Updates):
    def forward(self, x):
        scores = (self.attn.out(x) + self.attn.bias).softmax(-1)
        self.attn.bias = self.attn.bias - scores.detach().sum((0, 1))
        return x + scores


def test_a_block_that_assigns_a_buffer_is_compiled_inside_its_checkpoint():
    with warns("compiled-inside", naming="Assigns"):
        actual = stateful.train(algorithm("none", compile=QUICK_COMPILE), model(Assigns))
    torch.testing.assert_close(actual, stateful.train(None, model(Assigns)), rtol=0, atol=1e-6)


@torch.library.custom_op("flash_attn_undeclared::_flash_attn_forward", mutates_args=())
def draw_mask(x: torch.Tensor) -> torch.Tensor:
    """Like flash-attn's kernels, it has no tag that says it is random."""
    return F.dropout(torch.ones_like(x), 0.1)


draw_mask.register_fake(torch.empty_like)


class Dropped(torch.autograd.Function):
    """flash-attn's Python has this form: backward reads what the kernel returned."""

    @staticmethod
    def forward(ctx, x):
        mask = torch.ops.flash_attn_undeclared._flash_attn_forward(x)
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class FlashAttention(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(width, width), torch.nn.Linear(width, width)

    def forward(self, x):
        return self.out(Dropped.apply(self.qkv(x)))


class Flash(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.attn = FlashAttention(width)

    def forward(self, x):
        return x + self.attn(x)


def test_a_compiled_recompute_draws_the_mask_of_a_kernel_that_does_not_declare_it():
    def run(**settings):
        return stateful.train(algorithm("none", compile=QUICK_COMPILE, **settings), model(Flash))

    expected = run(targets="none")
    for targets in ("all", {"attn": "all"}):
        with warns("compiled-inside", naming="_flash_attn_forward"):
            assert_identical(run(targets=targets), expected)
    assert_identical(run(keep="attention"), expected)


@MODES
def test_stored_tensors_do_not_keep_earlier_microbatches_alive(reentrant):
    built, batch, stored = model(stateful.StoresMean, stateful.ReadsMeans), tokens(2), []
    applied = transform(built, algorithm("none", reentrant=reentrant).options)
    for _ in range(4):
        applied.forward_backward(lambda: built.loss(built(batch), batch))
        stored.append(weakref.ref(built.model.blocks[0].logged["unused"]))
    gc.collect()
    assert [tensor() is None for tensor in stored[:2]] == [True, True]


def test_a_retained_graph_is_recomputed_twice_from_the_same_state():
    def gradients(**settings):
        built = model(stateful.Spectral)
        transform(built, algorithm("none", **settings).options)
        loss = built(tokens(2)).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: parameter.grad for name, parameter in built.named_parameters()} | dict(built.named_buffers())

    assert_identical(gradients(), gradients(targets="none"))


def test_a_graph_whose_stored_tensors_were_let_go_is_refused():
    built = model(stateful.StoresMean)
    transform(built, algorithm("none").options)
    built(tokens(2))
    loss = built(tokens(2)).sum()
    loss.backward(retain_graph=True)
    built(tokens(2))
    with raises("recomputed-too-late", naming="StoresMean"):
        loss.backward()


@MODES
def test_a_large_buffer_that_is_overwritten_unforeseen_is_refused(reentrant):
    built = model(Block)
    built.model.blocks[0].register_buffer("table", torch.zeros(2**17))
    transform(built, algorithm("none", reentrant=reentrant).options)
    loss = built(tokens(2)).sum()
    built.model.blocks[0].table += 1
    with raises("state-changed-in-place", naming="table"):
        loss.backward()


@MODES
def test_a_loss_that_a_recompute_leaves_in_a_hooks_list_is_refused(reentrant):
    collected = []

    class Collects(stateful.Tiny):
        def loss(self, outputs, batch):
            return super().loss(outputs, batch) + sum(collected.pop() for _ in range(len(collected)))

    built = model(Block, Collects)
    built.model.blocks[1].norm_1.register_forward_pre_hook(lambda _, args: collected.append(args[0].mean()))
    with raises("recompute-left-tensor"):
        stateful.train(algorithm("none", reentrant=reentrant), built)


@pytest.mark.parametrize("targets", ["all", 1])
def test_a_tensor_that_one_block_stores_for_another_is_exact_or_when_reentrant_refused(targets):
    class Shares(Block):
        def forward(self, x):
            return super().forward(x) + self.shared.setdefault("keys", self.norm_1(x))

    def run_blocks(self, x):
        self.blocks[0].shared = self.blocks[1].shared = {}
        return self.blocks[1](self.blocks[0](x))

    def run(algorithms):
        return stateful.train(algorithms, model(Shares, net=stateful.net(run_blocks)))

    assert_identical(run(algorithm("none", targets=targets)), run(None))
    with raises("tensor-escaped"):
        run(algorithm("none", targets=targets, reentrant=True))
