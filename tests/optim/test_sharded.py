"""Each world size is started once, and does everything that the tests below look at."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.profiler import profile

from composer_ext import AdamMini, ComposerExtError
from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from tests.optim.models import Attention, Decoder, backward, distance, hugging_face, train, with_experts
from tests.ranks import run_ranks

CASES = {
    "three heads, one KV head": (Decoder, {}),
    "separate projections": (lambda: Decoder(fused=False), {}),
    "whole V and embedding": (lambda: Decoder(kv_heads=3), {"whole_v": True, "partition": {"embedding": "whole"}}),
    "stacked experts": (lambda: with_experts("transposed"), {}),
    "transposed": (lambda: hugging_face("gpt2", num_attention_heads=3), {"eps": 1e-6}),
    "interleaved": (
        lambda: hugging_face("gpt_neox", num_attention_heads=3, intermediate_size=8),
        {"whole_v": True, "eps": 1e-6},  # K's bias has only rounding noise for a gradient, which Adam would magnify.
    ),
}
FULL = StateDictOptions(full_state_dict=True)


def sharded(build, settings, mesh):
    """As in a Trainer: the optimizer comes first, and is then given the sharded parameters."""
    model = build()
    optimizer = AdamMini(model, **settings)
    shard(model, {}, mesh)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    return model, optimizer


def train_sharded(model, optimizer, steps):
    train(model, optimizer, steps)  # Every rank has the same batch.
    return get_state_dict(model, optimizer, options=FULL)


def collectives_in_a_step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with profile() as profiler:
        optimizer.step()
    return sum(event.name.startswith("gloo:") for event in profiler.events())


def on_rank(folder, saved):
    mesh = build_mesh("cpu", 1, torch.distributed.get_world_size())
    results = {"collectives": {}, "bytes": {}}
    for name, case in CASES.items():
        model, optimizer = sharded(*case, mesh)
        results["collectives"][name] = collectives_in_a_step(model, optimizer)
        moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        results["bytes"][name] = sum(moment.to_local().nbytes for moment in moments)

        model, optimizer = sharded(*case, mesh)
        results[name, "halfway"] = copy.deepcopy(train_sharded(model, optimizer, range(5)))
        if torch.distributed.get_rank() == 0:
            torch.save(results[name, "halfway"], folder / f"{name}.pt")
        dcp.save(sharded_state(model, optimizer), checkpoint_id=folder / name)
        results[name, "unbroken"] = train_sharded(model, optimizer, range(5, 10))[0]

        for form in ("full", "sharded") if saved else ():
            model, optimizer = sharded(*case, mesh)
            weights, state = (
                torch.load(saved / f"{name}.pt") if form == "full" else load(model, optimizer, saved / name)
            )
            options = FULL if form == "full" else None
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
            results[name, form] = train_sharded(model, optimizer, range(5, 10))[0]

    results["aligned"] = collectives_in_a_step(*sharded(lambda: Attention(6, 6, 2, fused=False), {}, mesh))
    results["refusals"] = [refusal(under_fsdp1, True), refusal(under_fsdp1, False), refusal(sharded_twice)]
    return results


def sharded_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(model, optimizer, path):
    both = sharded_state(model, optimizer)
    dcp.load(both, checkpoint_id=path)
    return both.values()


def under_fsdp1(use_orig_params):
    model = Decoder()
    optimizer = AdamMini(model)
    FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizer.step()


def sharded_twice():
    layer, mesh = nn.Linear(6, 6, bias=False), init_device_mesh("cpu", (1, torch.distributed.get_world_size()))
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0), Shard(1)]))
    AdamMini(layer).step()


def refusal(function, *args):
    with pytest.raises(ComposerExtError) as caught:
        function(*args)
    return str(caught.value)


@pytest.fixture(scope="module")
def alone():
    models = {name: build() for name, (build, _) in CASES.items()}
    for name, model in models.items():
        train(model, AdamMini(model, **CASES[name][1]), range(10))
    return {name: model.state_dict() for name, model in models.items()}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    two = run_ranks(2, on_rank, folder, None)
    three = run_ranks(3, on_rank, tmp_path_factory.mktemp("three"), folder)
    return {2: two, 3: three}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_match_one_process_with_one_collective_a_step(alone, worlds, world_size, name):
    assert distance(worlds[world_size][0][name, "unbroken"], alone[name]) < 1e-5
    assert [rank["collectives"][name] for rank in worlds[world_size]] == [1] * world_size


def test_blocks_within_a_shard_need_no_collective(worlds):
    assert [rank["aligned"] for ranks in worlds.values() for rank in ranks] == [0] * 5


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_state_of_two_ranks_resumes_on_three(alone, worlds, form, name):
    assert distance(worlds[3][0][name, form], alone[name]) < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_state_of_three_ranks_resumes_in_one_process(alone, worlds, name):
    build, settings = CASES[name]
    model = build()
    optimizer = AdamMini(model, **settings)
    weights, state = worlds[3][0][name, "halfway"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, range(5, 10))
    assert distance(model.state_dict(), alone[name]) < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_a_rank_holds_only_its_share_of_the_state(worlds, name):
    adamw = 2 * sum(parameter.nbytes for parameter in CASES[name][0]().parameters())
    assert max(rank["bytes"][name] for rank in worlds[2]) < 0.7 * adamw / 2


def test_sharding_that_it_cannot_follow_is_refused(worlds):
    *fsdp1, twice = worlds[2][0]["refusals"]
    assert all("[adam-mini-fsdp1]" in message and "FSDP_VERSION=2" in message for message in fsdp1)
    assert "one dimension of the mesh" in twice


def distributed(shape, placements):
    """FSDP2 can't reduce over a hybrid mesh on gloo, so the gradients are placed by hand."""
    mesh, whole, model = init_device_mesh("cpu", shape), Decoder(), Decoder()
    for name, parameter in list(model.named_parameters()):
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, nn.Parameter(distribute_tensor(parameter, mesh, placements)))
    model.head.weight = model.embedding.weight
    optimizer, reference = AdamMini(model), AdamMini(whole)
    for step in range(5):
        whole.zero_grad()
        backward(whole, step)
        for parameter, source in zip(model.parameters(), whole.parameters(), strict=True):
            parameter.grad = distribute_tensor(source.grad, mesh, placements)
        optimizer.step()
        reference.step()
    weights = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    return distance(weights, whole.state_dict()), collectives_in_a_step(model, optimizer)


@pytest.mark.slow
def test_hybrid_sharding_matches_one_process():
    for error, collectives in run_ranks(4, distributed, (2, 2), [Replicate(), Shard(0)]):
        assert error < 1e-5 and collectives == 1
