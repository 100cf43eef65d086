"""The fused loss and the optimizers under torch's FSDP2."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from composer_ext.optim.build import build_optimizer
from composer_ext.optim.options import OptimizerConfig
from tests.ranks import run_ranks
from tests.train.models.small import mpt, tokens

OPTIMIZERS = {"decoupled_adamw": {"eps": 1e-3}, "decoupled_lionw": {}, "decoupled_sgdw": {"momentum": 0.9}}


def sharded(model, blocks, **keywords):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*blocks, model.model):
        fully_shard(module, mesh=mesh, **keywords)
    return model


def step(model, optimizer, seed):
    optimizer.zero_grad()
    for microbatch in range(2):
        (model(tokens(samples=12, seed=2 * seed + microbatch))["loss"] / 2).backward()


def both_ways():
    """Both ranks have the same batch, so their mean gradient is that of one process."""
    gaps = {}
    for index, (name, keys) in enumerate(OPTIMIZERS.items()):
        sizes = {"vocab_size": 65, "n_layers": 1, "no_bias": True, "tie_word_embeddings": index != 1}
        models = [mpt(**sizes), mpt(**sizes)]
        sharded(models[1], models[1].model.transformer.blocks)
        config = OptimizerConfig(name=name, lr=0.01, weight_decay=5e-4, **keys)
        optimizers = [build_optimizer(config, model) for model in models]
        for seed in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                step(model, optimizer, seed)
            if ranks_add_up():
                for parameter in models[1].parameters():
                    parameter.grad.to_local().div_(2)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] *= 0.5
                optimizer.step()
        pairs = zip(models[0].parameters(), models[1].parameters(), strict=True)
        gaps[name] = max((whole - shard.full_tensor()).abs().max().item() for whole, shard in pairs)

    whole, in_bf16 = mpt(attn_config={"alibi": True, "rope": True}), mpt(attn_config={"alibi": True, "rope": True})
    sharded(in_bf16, in_bf16.model.transformer.blocks, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for model in (whole, in_bf16):
        step(model, model, 0)
    expected, actual = (model.model.transformer.wte.weight.grad for model in (whole, in_bf16))
    bf16_error = (actual.full_tensor() / (2 if ranks_add_up() else 1) - expected).norm() / expected.norm()
    return gaps, bf16_error.item()


def ranks_add_up():
    """On torch 2.7, gloo answers a request for the mean with the sum."""
    result = torch.zeros(1)
    torch.distributed.reduce_scatter_tensor(result, torch.ones(2), torch.distributed.ReduceOp.AVG)
    return result.item() == 2


def test_two_ranks_take_the_steps_of_one_process():
    for gaps, bf16_error in run_ranks(2, both_ways):
        assert gaps.keys() == OPTIMIZERS.keys()
        assert max(gaps.values()) < 1e-6, gaps
        assert 0 < bf16_error < 0.03
