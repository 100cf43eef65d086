import copy

import composer.optim
import pytest
import torch

from composer_ext.optim.build import build_optimizer
from composer_ext.optim.decoupled import DecoupledAdamW, DecoupledLionW
from composer_ext.optim.options import OptimizerConfig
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


def test_adamw_is_one_kernel_for_all_parameters():
    parameters = weights()
    optimizer = DecoupledAdamW(parameters)
    with torch.profiler.profile() as profile:
        run(optimizer, parameters, [1])
    assert [event.name for event in profile.events()].count("aten::_fused_adamw_") == 1


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (DecoupledAdamW, DecoupledAdamW, 0),
        (DecoupledLionW, DecoupledLionW, 0),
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
