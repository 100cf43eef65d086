"""AdamMini as the YAML builds it: with a schedule, clipping, FP8, a tied head and a frozen layer."""

import copy
import json

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from composer_ext import AdamMini
from composer_ext.cli.main import main
from composer_ext.optim.partition import UNPLACED, partition_model
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import load_config, parse_config
from composer_ext.train.models.build import build_model
from tests.expect import raises
from tests.optim.models import Decoder, distance, train
from tests.parallel import jobs
from tests.ranks import run_ranks

OPTIMIZER = {"name": "adam_mini", "lr": 1e-3, "eps": 1e-6, "whole_v": True, "disable_grad": "wpe"}
RUN = {
    "model": {"d_model": 48, "n_heads": 3, "attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 1}},
    "optimizer": OPTIMIZER,
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "1ba"},
    "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}},
    "max_duration": "4ba",
    "global_train_batch_size": 12,
}
EMULATED = {"fp8": {"backend": "emulated"}}


def test_the_trainer_steps_it_as_a_plain_loop_would():
    trainer = build_trainer(parse_config(jobs.settings(**RUN, fp8_ckpt=EMULATED)))
    model, (optimizer,) = trainer.state.model, trainer.state.optimizers
    # The twin is never converted to FP8, and is given the gradients and rates that the Trainer's optimizer saw.
    twin = build_model(parse_config(jobs.settings(**RUN)).model, meta=False)
    start, twin_optimizer, rates = copy.deepcopy(twin.state_dict()), AdamMini(twin, eps=1e-6, whole_v=True), []

    def follow(*_):
        for source, target in zip(model.parameters(), twin.parameters(), strict=True):
            target.grad = source.grad
        assert torch.nn.utils.get_total_norm([p.grad for p in twin.parameters() if p.grad is not None]) < 0.501
        rates.append(optimizer.param_groups[0]["lr"])
        twin_optimizer.param_groups[0]["lr"] = rates[-1]
        twin_optimizer.step()

    optimizer.register_step_post_hook(follow)
    trainer.fit()
    trainer.close()
    weights = model.state_dict()
    assert rates == pytest.approx([0, 0, 1e-3, 7.5e-4])  # Composer applies each rate a batch late.
    assert distance(weights, twin.state_dict()) == 0
    assert [name for name in weights if torch.equal(weights[name], start[name])] == ["model.transformer.wpe.weight"]


def sharded_runs(*runs):
    return [jobs.train(jobs.settings(**RUN, **run)).weights for run in runs]


def test_a_sharded_run_resumes_at_another_world_size(tmp_path):
    forms = ("full", "sharded")
    saves = [
        {"fsdp_config": {"state_dict_type": form}, "save_folder": str(tmp_path / form), "save_interval": "2ba"}
        for form in forms
    ]
    gathered = {"fsdp_config": {}, "fp8_ckpt": {"fp8": {"backend": "emulated", "all_gather": True}}}
    *unbroken, in_fp8 = run_ranks(2, sharded_runs, *saves, gathered)[0]
    loads = [
        {"fsdp_config": {"state_dict_type": form}, "load_path": str(next((tmp_path / form).glob("ep0-ba2*")))}
        for form in forms
    ]
    resumed = run_ranks(3, sharded_runs, *loads)[0]
    (alone,) = sharded_runs({})
    for weights in [*unbroken, *resumed]:
        assert distance(weights, alone) < 1e-5
    # Weights that FSDP2 gathers in FP8 are a tensor subclass. They must have moved, and the same way.
    start = build_model(parse_config(jobs.settings(**RUN)).model, meta=False).state_dict()
    name = "model.transformer.blocks.0.attn.Wqkv.weight"
    assert torch.cosine_similarity(*((w[name] - start[name]).flatten() for w in (in_fp8, alone)), dim=0) > 0.9


def test_state_of_mpt_125m_is_at_most_51_percent_of_adamws():
    model = build_model(load_config("mpt-125m").model, meta=True)
    assert UNPLACED not in {blocks.role for _, blocks in partition_model(model).values()}
    optimizer = AdamMini(model)
    optimizer.step()
    state = sum(value.nbytes for held in optimizer.state.values() for value in held.values() if torch.is_tensor(value))
    assert 0.5 < state / (2 * sum(parameter.nbytes for parameter in model.parameters())) <= 0.51


def test_the_planner_counts_its_state(capsys):
    def peak(optimizer):
        settings = [f"optimizer.name={optimizer}", "algorithms.fp8_ckpt.fp8.backend=none", "model.n_layers=1"]
        with pytest.raises(SystemExit, match="0"):
            main(["plan", "quickstart", *settings, "--budget", "1GiB", "--json"])
        return json.loads(capsys.readouterr().out)["peak_bytes"]

    model = build_model(load_config("quickstart", ["model.n_layers=1"]).model, meta=True)
    one_moment = sum(parameter.nbytes for parameter in model.parameters())
    assert peak("decoupled_adamw") - peak("adam_mini") == pytest.approx(one_moment, rel=0.1)


def saved_state(model, **settings):
    optimizer = AdamMini(model, **settings)
    train(model, optimizer, range(3))
    return optimizer, copy.deepcopy(get_optimizer_state_dict(model, optimizer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resume_is_exact_even_where_a_layer_never_had_a_gradient(dtype):
    model = Decoder()
    model.unused = torch.nn.Linear(2, 2)
    optimizer, state = saved_state(model.to(dtype))
    resumed = copy.deepcopy(model)
    resumed_optimizer = AdamMini(resumed)
    set_optimizer_state_dict(resumed, resumed_optimizer, state)
    train(model, optimizer, range(3, 6))
    train(resumed, resumed_optimizer, range(3, 6))
    assert distance(model.state_dict(), resumed.state_dict()) == 0
    torch.testing.assert_close(resumed_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def test_state_that_it_cannot_use_is_refused():
    model = Decoder()
    optimizer, state = saved_state(model)
    with raises("adam-mini-state-mismatch", naming="blocks.0.attn.Wqkv.weight"):
        set_optimizer_state_dict(model, AdamMini(model, partition={"Wqkv": "element"}), copy.deepcopy(state))
    with raises("adam-mini-other-state"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    assert state["param_groups"][0]["adam_mini_version"] == 1
    state["param_groups"][0]["adam_mini_version"] = 2
    with raises("newer-format"):
        set_optimizer_state_dict(model, optimizer, state)
