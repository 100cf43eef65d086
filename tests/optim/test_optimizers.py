import copy
import re
from types import SimpleNamespace

import composer.optim
import pytest
import torch
from packaging.version import Version

from composer_ext.environment.facts import Package
from composer_ext.optim.build import build_optimizer
from composer_ext.optim.elementwise import AdamW, DecoupledAdamW, DecoupledLionW
from composer_ext.optim.options import OptimizerConfig
from composer_ext.train.preflight.optimizer import optimizer_findings
from tests.expect import raises
from tests.train.models.small import mpt

ADAMW = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 9e-4}


def weights():
    torch.manual_seed(0)
    return torch.nn.ParameterList([torch.randn(37, 5), torch.randn(3), torch.randn(2)])


def run(optimizer, parameters, steps):
    """As Composer steps: gradients appear inside a closure, and the rate changes. The last weight has no gradient."""
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            sum((parameter * (step + 1)).sin().sum() / 3**step for parameter in list(parameters)[:2]).backward()
            return step

        optimizer.param_groups[0]["lr"] = 0.01 * step / 5
        assert optimizer.step(closure) == step
    return parameters.state_dict()


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_takes_the_steps_of_composers(amsgrad):
    results = []
    for kind in (DecoupledAdamW, composer.optim.DecoupledAdamW):
        parameters = weights()
        results.append(run(kind(parameters, **ADAMW, amsgrad=amsgrad), parameters, range(6)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adamw_takes_the_steps_of_torchs(amsgrad):
    results = []
    for kind in (AdamW, torch.optim.AdamW):
        parameters = weights()
        results.append(run(kind(parameters, **ADAMW | {"weight_decay": 0.1}, amsgrad=amsgrad), parameters, range(6)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", [AdamW, DecoupledAdamW])
def test_adamw_is_one_kernel_for_all_parameters(kind):
    parameters = weights()
    optimizer = kind(parameters)
    with torch.profiler.profile() as profile:
        run(optimizer, parameters, [1])
    assert [event.name for event in profile.events()].count("aten::_fused_adamw_") == 1


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (DecoupledAdamW, DecoupledAdamW, 0),
        (DecoupledLionW, DecoupledLionW, 0),
        (torch.optim.AdamW, AdamW, 1e-6),
        (composer.optim.DecoupledAdamW, DecoupledAdamW, 1e-6),
        (DecoupledAdamW, composer.optim.DecoupledAdamW, 1e-6),
    ],
)
def test_a_resumed_optimizer_goes_on_as_an_unbroken_one(first, second, tolerance):
    assert first.__name__ == second.__name__  # Composer files the state under this name.
    parameters = weights()
    optimizer = first(parameters, lr=0.01, weight_decay=9e-4)
    run(optimizer, parameters, range(3))
    resumed_parameters = copy.deepcopy(parameters)
    resumed = second(resumed_parameters, lr=1.0)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    expected = run(optimizer, parameters, range(3, 6))
    torch.testing.assert_close(run(resumed, resumed_parameters, range(3, 6)), expected, rtol=0, atol=tolerance)


def test_lion_by_hand():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = DecoupledLionW([weight], lr=0.2, betas=(0.5, 0.5), weight_decay=0.2)
    optimizer.param_groups[0]["lr"] = 0.1  # so a step decays by a tenth
    for weight.grad in torch.tensor([[4.0, -4.0], [-1.0, 3.0]]):
        optimizer.step()
    torch.testing.assert_close(weight.data, torch.tensor([0.8 * 0.9 - 0.1, 1.0 * 0.9 - 0.1]))


def test_groups_and_frozen_parameters_follow_their_patterns():
    model = mpt()
    groups = [{"param_str_match": "norm_f", "weight_decay": 0}, {"param_str_match": "norm", "lr": 0.5}]
    config = OptimizerConfig(name="decoupled_adamw", lr=0.1, param_groups=groups, disable_grad="wpe")
    found = [
        (len(g["params"]), g["initial_lr"], g["weight_decay"]) for g in build_optimizer(config, model).param_groups
    ]
    assert found == [(18, 0.1, 1e-5), (2, 0.1, 0), (8, 0.5, 1e-5)]
    assert [name for name, value in model.named_parameters() if not value.requires_grad] == [
        "model.transformer.wpe.weight"
    ]
    with raises("parameter-pattern-unmatched"):
        build_optimizer(OptimizerConfig(name="decoupled_adamw", disable_grad="lm_head"), model)


@pytest.mark.parametrize("name", ["adamw", "adam_mini", "decoupled_lionw"])
def test_what_the_model_freezes_stays_out_of_the_optimizer(name):
    model = mpt()
    model.model.transformer.blocks[0].requires_grad_(False)
    [group] = build_optimizer(OptimizerConfig(name=name), model).param_groups
    assert set(group["params"]) == {parameter for parameter in model.parameters() if parameter.requires_grad}


def findings(torch_version="2.16.0", **settings):
    facts = SimpleNamespace(packages={"torch": Package(Version(torch_version))})
    return list(optimizer_findings(OptimizerConfig(**settings), facts))


@pytest.mark.parametrize("name", ["decoupled_adamw", "decoupled_lionw", "decoupled_sgdw"])
def test_the_checker_says_what_a_decoupled_decay_takes_and_its_fix_gives_torchs_meaning(name):
    def lost_in_a_step(weight_decay):
        layer = torch.nn.Linear(1, 1, bias=False)
        before, layer.weight.grad = layer.weight.item(), torch.zeros(1, 1)
        build_optimizer(OptimizerConfig(name=name, lr=3e-4, weight_decay=weight_decay), layer).step()
        return 1 - layer.weight.item() / before

    [finding] = findings(name=name, lr=3e-4, weight_decay=0.1)
    assert (finding.id, finding.severity) == ("weight-decay", "warning")
    assert f"{lost_in_a_step(0.1):.0%}" in finding.message
    fixed = float(re.search(r"optimizer.weight_decay=([^`]+)", finding.fix)[1])
    assert lost_in_a_step(fixed) == pytest.approx(3e-4 * 0.1, rel=0.01)
    assert not findings(name=name, lr=3e-4, weight_decay=fixed)


def test_the_checker_reads_groups_and_leaves_torchs_meaning_alone():
    groups = [{"param_str_match": "norm", "weight_decay": 0}, {"param_str_match": "ffn", "weight_decay": 0.01}]
    [finding] = findings(name="decoupled_adamw", param_groups=groups)
    assert "optimizer.param_groups.1.weight_decay=1.00e-05" in finding.fix
    assert not [found for name in ("adamw", "muon", "adam_mini") for found in findings(name=name, weight_decay=0.1)]


def test_the_checker_knows_which_torch_has_muon():
    assert [finding.id for finding in findings("2.7.0+cu126", name="muon")] == ["muon-missing"]
    assert bool(findings(torch.__version__, name="muon")) != hasattr(torch.optim, "Muon")
