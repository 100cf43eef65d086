"""Blocks that keep state. Each case takes an algorithm, and returns what the run left in weights and buffers."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests import tiny
from tests.awkward import net
from tests.tiny import Block, Tiny

CASES = {}
LOSSES = []


def case(function):
    CASES[function.__name__] = function
    return function


def train(algorithm, model):
    """The guard watches two steps, and the third runs without it."""
    return tiny.train(algorithm, model, max_duration="3ba")


def model(block, kind=Tiny, **keywords):
    return kind(depth=2, block=block, **keywords)


class Spectral(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.parametrized = nn.utils.parametrizations.spectral_norm(nn.Linear(width, 8))
        self.hooked = nn.utils.spectral_norm(nn.Linear(8, width))

    def forward(self, x):
        return super().forward(x) + self.hooked(self.parametrized(x).tanh())


@case
def spectral_norm(algorithm):
    return train(algorithm, model(Spectral))


class Balanced(Block):
    """Adds a bias to its scores and then updates it, as DeepSeek's router does, in each way that one can."""

    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.register_buffer("in_place", torch.zeros(width))
        self.register_buffer("assigned", torch.zeros(width))
        self.register_buffer("large", torch.zeros(2**12, width))
        self.frozen = nn.Parameter(torch.zeros(width), requires_grad=False)
        self.listed = [torch.zeros(width)]

    def forward(self, x):
        scores = (x + self.in_place + self.assigned + self.large[0] + self.frozen + self.listed[0]).softmax(-1)
        load = scores.detach().mean((0, 1))
        self.in_place -= load
        self.assigned = self.assigned + load.square()
        for tensor in (self.large, self.frozen, self.listed[0]):
            tensor.data.add_(load.sqrt())
        return super().forward(x * scores * x.shape[-1])


@case
def buffers_read_and_then_updated(algorithm):
    return train(algorithm, model(Balanced))


class Annealed(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.calls, self.schedule = 0, SimpleNamespace(temperature=2.0)
        self.generator, self.chooser = torch.Generator().manual_seed(0), random.Random(0)

    def forward(self, x):
        self.calls += 1
        self.schedule.temperature *= 0.9
        noise = random.random() + np.random.rand() + self.chooser.random() + torch.rand((), generator=self.generator)
        return super().forward(x * (self.schedule.temperature + 1 / self.calls + noise) / 4)


@case
def counters_and_other_random_numbers(algorithm):
    return train(algorithm, model(Annealed))


class Appends(Block):
    def forward(self, x):
        self.losses.append(self.norm_1(x).square().mean())
        x = super().forward(x)
        remember(x.mean())
        return x


def remember(loss):
    LOSSES.append(loss)


class SumsAndClears(Tiny):
    def loss(self, outputs, batch):
        losses = self.model.blocks[0].losses
        auxiliary = sum(losses) + sum(LOSSES)
        losses.clear()
        LOSSES.clear()
        return super().loss(outputs, batch) + auxiliary


@case
def auxiliary_losses_in_lists(algorithm):
    built = model(Appends, SumsAndClears)
    built.model.blocks[0].losses = built.model.blocks[1].losses = []
    weights = train(algorithm, built)
    assert not LOSSES and not built.model.blocks[0].losses
    return weights


class StoresMean(Block):
    """A mean saves nothing for backward."""

    def forward(self, x):
        self.aux = x.mean(-1)
        x = super().forward(x)
        self.logged = {"unused": x.square().mean()}
        return x


class ReadsMeans(Tiny):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + sum(block.aux.square().mean() for block in self.model.blocks)


@case
def attribute_read_by_the_loss(algorithm):
    return train(algorithm, model(StoresMean, ReadsMeans))


@case
def hooks_on_weights(algorithm):
    built = model(Block)
    first, second = built.model.blocks
    second.attn.out.weight = first.attn.out.weight
    for parameter in first.parameters():
        parameter.register_hook(torch.zeros_like)
    before = {name: value.clone() for name, value in first.state_dict().items()}
    optimizer = torch.optim.SGD(built.parameters(), lr=0.1)
    weights = tiny.train(algorithm, built, optimizers=optimizer, max_duration="2ba")
    tiny.assert_identical(first.state_dict(), before)
    return weights


@case
def eval_pass_then_train_pass(algorithm):
    def run_blocks(self, x):
        passes = []
        for training in (False, True):
            self.blocks.train(training)
            passes.append(self.blocks[1](self.blocks[0](x)))
        return sum(passes)

    return train(algorithm, model(Block, net=net(run_blocks)))


class Hidden(Block):
    """No snapshot can rewind an iterator. It scales only what the feed-forward sees."""

    scales = itertools.repeat(1)

    def forward(self, x):
        x = x + self.attn(self.norm_1(x)) * next(self.scales)
        return x + self.ffn(self.norm_2(x))


def with_hidden_state():
    built = model(Hidden)
    built.model.blocks[1].scales = itertools.cycle([1, 2])
    return built


class AddsInAnyOrder(Block):
    """As a kernel with atomic additions does."""

    orders = itertools.count()

    def forward(self, x):
        terms = [x, *(x.roll(shift, -1) / 7 for shift in range(1, 8))]
        random.Random(next(self.orders)).shuffle(terms)
        return super().forward(sum(term.to(self.dtype) for term in terms).float())


def non_deterministic(dtype):
    built = model(AddsInAnyOrder)
    for block in built.model.blocks:
        block.dtype = dtype
    return built
