"""A tiny transformer, and a short run of it in Composer's Trainer."""

import torch
import torch.nn.functional as F
from composer import Trainer
from composer.models import ComposerModel
from torch import nn
from torch.utils.data import DataLoader

from composer_ext import FP8Checkpointing

VOCABULARY = 48
# The same saved tensors as inductor, with no C++ compiler.
QUICK_COMPILE = {"backend": "aot_eager_decomp_partition"}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm_1, self.attn, self.norm_2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.ffn = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attn(self.norm_1(x)))
        return x + self.dropout(self.ffn(self.norm_2(x)))


class Net(nn.Module):
    def __init__(self, width, depth, dropout, block):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(block(width, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.head.weight = self.embed.weight

    def run_blocks(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return self.head(self.norm(self.run_blocks(self.embed(tokens))))


class Tiny(ComposerModel):
    """Every instance starts from the same weights."""

    def __init__(self, width=32, depth=3, dropout=0.1, block=Block, net=Net):
        super().__init__()
        torch.manual_seed(0)
        self.model = net(width, depth, dropout, block)

    def forward(self, batch):
        return self.model(batch[:, :-1])

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs.flatten(0, 1).float(), batch[:, 1:].flatten())

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs


def tokens(samples=32, length=16):
    return torch.randint(VOCABULARY, (samples, length + 1), generator=torch.Generator().manual_seed(1))


def loader(samples=32, length=16):
    return DataLoader(tokens(samples, length), batch_size=4, generator=torch.Generator())


def algorithm(backend="emulated", recipe="tensorwise", fp8=(), compile=False, **checkpoint):
    fp8 = {"backend": backend, "recipe": recipe, **dict(fp8)}
    return FP8Checkpointing(fp8=fp8, checkpoint=checkpoint, compile=compile, check=False)


def trainer(algorithms, model=None, **keywords):
    """Four SGD steps of two microbatches each, unless `keywords` say otherwise."""
    model = Tiny() if model is None else model
    defaults = {
        "optimizers": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01),
        "train_dataloader": loader(),
        "max_duration": "4ba",
        "device_train_microbatch_size": 2,
        "device": "cpu",
        "seed": 3,
        "run_name": "tiny",
        "progress_bar": False,
    }
    return Trainer(model=model, algorithms=algorithms, **defaults | keywords)


def train(algorithms, model=None, **keywords):
    """The state dict after a run."""
    run = trainer(algorithms, model, **keywords)
    try:
        run.fit()
        return run.state.model.state_dict()
    finally:
        run.close()


def assert_identical(actual, expected):
    assert all(tensor.isfinite().all() for tensor in expected.values())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def differs(one, other):
    return any(not torch.equal(one[name], other[name]) for name in one)
