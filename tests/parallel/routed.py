"""A model in which each sample names the expert that it goes to, so that a test decides what every rank uses."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from composer.loggers import InMemoryLogger
from composer.models import ComposerModel
from composer.utils import FSDP2Config, ParallelismConfig
from torch import nn
from torch.distributed.tensor import DTensor

from composer_ext import FP8Checkpointing
from composer_ext.parallel.callback import Sharding
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.gradient_norm import GradientClipping, GradientNorm
from composer_ext.parallel.layout import RankLayout
from tests import tiny

# For each step, its four samples. With two ranks, each takes two microbatches of one. Expert 3 is never used.
ROUTES = [
    [0, 0, 1, 1],  # Each rank uses another expert.
    [2, 0, 0, 0],  # Only an earlier microbatch uses 2, and 1 has momentum but no gradient.
    [0, 1, 2, 2],  # The ranks have unequal numbers of idle experts, and only a last microbatch uses 1.
]
WIDTH, CLIP = 4, 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, routes):
        rows = [self.experts[route](row) for row, route in zip(self.shared(x).tanh(), routes, strict=True)]
        return x + torch.stack(rows)


class Net(nn.Module):
    def __init__(self, passes):
        super().__init__()
        self.passes, self.first = passes, nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.rare, self.muted = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(WIDTH))
        self.frozen = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def forward(self, x, routes):
        x = self.first(x) * self.frozen
        for block in [*self.blocks] * self.passes:
            x = block(x, routes)
        # A gradient of zero is still a gradient, so `muted` decays whenever it is used.
        return torch.stack([x[at] * self.rare + 0 * self.muted if it == 1 else x[at] for at, it in enumerate(routes)])


class Routed(ComposerModel):
    def __init__(self, passes=1, loss_factor=1):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.loss_factor = Net(passes), loss_factor

    def forward(self, batch):
        rows = batch["input_ids"]
        return self.model(rows[:, 1:], rows[:, 0].int().tolist())

    def loss(self, outputs, batch):
        return outputs.float().square().mean() * self.loss_factor


def batches(rank=0, ranks=1):
    values = torch.randn(len(ROUTES), 4, WIDTH, generator=torch.Generator().manual_seed(1))
    steps = torch.cat([torch.tensor(ROUTES)[..., None], values], -1)
    return [{"input_ids": step.chunk(ranks)[rank]} for step in steps]


def optimizer_for(model, adam):
    """SGD shows a gradient's size, and Adam the count of its steps."""
    if adam:
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.5)
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def plain_torch(adam=False, passes=1, clip=False):
    model, norms = Routed(passes), []
    optimizer = optimizer_for(model, adam)
    for batch in batches():
        optimizer.zero_grad()
        model.loss(model(batch), batch).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP if clip else float("inf")).item())
        optimizer.step()
    return {"weights": weights_of(model), "norms": norms}


def weights_of(model, flattened=False):
    weights = {}
    for name, weight in model.named_parameters():
        if flattened:
            dist.all_gather_object(parts := [None] * dist.get_world_size(), weight.detach().clone())
            weight = torch.cat(parts)
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        weights[name.replace("._fsdp_wrapped_module", "")] = whole.detach().flatten()
    return weights


def fit(model, algorithms, adam=False, prepare=None, **keywords):
    keywords |= {"train_dataloader": batches(dist.get_rank(), dist.get_world_size()), "max_duration": "3ba"}
    keywords |= {"optimizers": optimizer_for(model, adam), "device_train_microbatch_size": 1}
    # Composer names a GPU when it wraps with FSDP1, which otherwise trains on a CPU.
    with patch("torch.cuda.current_device", return_value=torch.device("cpu")):
        trainer = tiny.trainer(algorithms, model, **keywords)
    try:
        if prepare:
            prepare(trainer.state)
        trainer.fit()
    finally:
        trainer.engine.close()


def without_fp8(checkpoint=None, **options):
    checkpoint = {"targets": "none"} if checkpoint is None else checkpoint
    return FP8Checkpointing(fp8={"backend": "none"}, checkpoint=checkpoint, check=False, blocks="Block", **options)


def ours(fsdp, options=(), adam=False, passes=1, clip=False, scaler=False):
    """With the callbacks of the train script. `fsdp` is None for DDP."""

    def prepare(state):
        if scaler:  # A Trainer on a CPU accepts only fp32 when it is built.
            state.precision, state.scaler = "amp_fp16", torch.amp.GradScaler("cpu", init_scale=1024)

    model, logger, algorithm = Routed(passes), InMemoryLogger(), without_fp8(**dict(options))
    settings = None if fsdp is None else FSDPSettings(**fsdp)
    ranks = RankLayout.of(settings, dist.get_world_size(), dist.get_world_size(), dist.get_rank())
    sharding = [Sharding(ranks, algorithm, None, 2)] if settings else []
    fit(
        model,
        [algorithm, *([GradientClipping("norm", CLIP)] if clip else [])],
        adam,
        prepare,
        callbacks=[*sharding, GradientNorm(ranks)],
        loggers=[logger],
        parallelism_config=ParallelismConfig() if settings else None,
    )
    return {"weights": weights_of(model), "norms": [float(norm) for _, norm in logger.data["grad_norm"]]}


def theirs(wrapper, fsdp_keys=(), options=(), adam=False, experts_are_units=False, **keywords):
    """In a Trainer of the user's own, to which they have only added the algorithm."""
    fsdp_keys = {"mixed_precision": "FULL", **dict(fsdp_keys)}
    fsdp = {"FSDP1": fsdp_keys, "FSDP2": wrapper == "FSDP2" and FSDP2Config(**fsdp_keys)}.get(wrapper)
    # On torch 2.7, gloo gives FSDP2 the sum of the ranks' gradients for their mean.
    dist.reduce_scatter_tensor(excess := torch.empty(1), torch.ones(dist.get_world_size()), dist.ReduceOp.AVG)
    model = Routed(loss_factor=1 / excess.item() if wrapper == "FSDP2" else 1)
    model.model.frozen.requires_grad_(not fsdp_keys.get("use_orig_params", True))  # A flat parameter trains whole.
    if experts_are_units:
        experts = {expert for block in model.model.blocks for expert in block.experts}
        model.model.fsdp_wrap_fn = lambda module: module in experts
    fit(model, [without_fp8(**dict(options))], adam, parallelism_config={"fsdp": fsdp}, **keywords)
    return {"weights": weights_of(model, flattened=wrapper == "FSDP1")}
