import pytest
import torch
from torch.distributed.tensor import distribute_tensor
from torch.profiler import profile

from composer_ext.optim.build import build_optimizer
from composer_ext.optim.options import OptimizerConfig
from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from tests.expect import raises
from tests.optim.models import KEPT, Decoder, backward, distance, logits, train, with_experts
from tests.parallel import jobs
from tests.ranks import run_ranks

HAS_MUON = hasattr(torch.optim, "Muon")
needs_muon = pytest.mark.skipif(not HAS_MUON, reason="this torch has no Muon")


def muon(model, **settings):
    return build_optimizer(OptimizerConfig(name="muon", **{"lr": 0.01} | settings), model)


@pytest.mark.skipif(HAS_MUON, reason="this torch has Muon")
def test_a_torch_without_muon_is_refused():
    with raises("muon-missing", torch.__version__):
        muon(Decoder())


@needs_muon
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "momentum": 0.8, "weight_decay": 0.3}])
def test_it_takes_the_steps_of_torchs_muon_and_adamw(settings):
    ours, theirs = Decoder(), Decoder()
    matrices = [weight for weight in theirs.blocks.parameters() if weight.ndim == 2]
    rest = [weight for name, weight in theirs.named_parameters() if weight.ndim == 1 or name == "embedding.weight"]
    optimizers = [
        muon(ours, **settings),
        torch.optim.Muon(matrices, lr=0.01, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), weight_decay=settings.get("weight_decay", 0.1)),
    ]
    for step in range(4):
        theirs.zero_grad()
        backward(theirs, step)
        for parameter, source in zip(ours.parameters(), theirs.parameters(), strict=True):
            parameter.grad = source.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert distance(ours.state_dict(), theirs.state_dict()) < 1e-6


@needs_muon
@pytest.mark.parametrize("form", ["stacked", "transposed"])
def test_each_stacked_expert_is_a_matrix_of_its_own(form):
    """Batched matmuls round to bf16 at other points, so the two agree to a few hundredths of a step."""
    start, models = logits(with_experts(form)), [with_experts(form), with_experts("listed")]
    for model in models:
        train(model, muon(model, disable_grad=r"^(?!.*experts)"), range(1))
    stacked, listed = (logits(model) - start for model in models)
    assert (stacked - listed).norm() < 0.1 * listed.norm()


@needs_muon
def test_groups_keep_their_settings_and_routers_go_to_adamw():
    model = with_experts("stacked")
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = muon(model, param_groups=[{"param_str_match": "ffn", "lr": 0.5}]).param_groups
    assert [(group["use_muon"], group["lr"]) for group in groups] == [(1, 0.01), (0, 0.01), (1, 0.5), (0, 0.5)]
    assert [names[weight] for weight in groups[3]["params"]] == [f"blocks.{i}.ffn.router.weight" for i in (0, 1)]


@needs_muon
def test_stored_state_loads_unless_it_is_newer():
    """The file was written after the same two steps."""
    model, stored = Decoder(), torch.load(KEPT / "muon-1.pt")
    unbroken, resumed = muon(model, lr=1e-12), muon(model)
    train(model, unbroken, range(2))
    resumed.load_state_dict(stored)
    torch.testing.assert_close(resumed.state_dict()["state"], unbroken.state_dict()["state"])
    stored["param_groups"][0]["muon_version"] = 2
    with raises("newer-format"):
        resumed.load_state_dict(stored)


def gap_from_one_process(build):
    """On the same gradients: bf16 would magnify a difference in their last bit."""
    whole, model = build(), build()
    shard(model, {}, build_mesh("cpu", 1, 3))
    optimizers = muon(whole), muon(model)
    for step in range(3):
        whole.zero_grad()
        backward(whole, step)
        for parameter, source in zip(model.parameters(), whole.parameters(), strict=True):
            parameter.grad = distribute_tensor(source.grad, parameter.device_mesh, parameter.placements)
        with profile() as profiler:
            optimizers[1].step()
        optimizers[0].step()
    weights = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    return distance(weights, whole.state_dict()), sum(event.name == "aten::clamp" for event in profiler.events())


def on_rank(folder):
    results = {"dense": gap_from_one_process(Decoder), "experts": gap_from_one_process(lambda: with_experts("stacked"))}
    for form in ("full", "sharded"):
        keys = {"optimizer": {"name": "muon"}, "global_train_batch_size": 3, "fsdp_config": {"state_dict_type": form}}
        saving = {"save_folder": str(folder / form), "save_interval": "2ba"}
        unbroken = jobs.train(jobs.settings(**keys, **saving))
        path = folder / form / ("ep0-ba2" if form == "sharded" else "ep0-ba2-rank0.pt")
        results[form] = jobs.gap(jobs.train(jobs.settings(**keys, load_path=str(path))), unbroken)
    return results


@needs_muon
def test_three_ranks_share_the_work_match_one_process_and_resume(tmp_path):
    ranks = run_ranks(3, on_rank, tmp_path)
    assert ranks[0]["dense"][0] < 1e-7 and ranks[0]["experts"][0] < 1e-7
    assert [rank["dense"][1] for rank in ranks] == [3, 3, 2]  # Each of the eight matrices is normalised once.
    assert ranks[0]["full"] == ranks[0]["sharded"] == 0
