"""A new backend is one class and one row of the table."""

import torch
import torch.nn.functional as F
from torch import nn

from composer_ext.core.fp8.abilities import BACKENDS, Abilities
from composer_ext.core.fp8.backend import Backend
from composer_ext.train.config.load import load_config
from composer_ext.train.preflight.gate import preflight
from composer_ext.train.run import run
from tests.tiny import algorithm, assert_identical, differs, train
from tests.train.small import SMALL


class RoundingLinear(nn.Linear):
    def forward(self, x):
        self.switch.reached = True
        rounded = x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()
        return F.linear(rounded if self.switch.on else x, self.weight, self.bias)


class Toy(Backend):
    library = "a toy"

    def convert(self, layer):
        converted = RoundingLinear(layer.in_features, layer.out_features, device="meta")
        converted.weight, converted.bias, converted.switch = layer.weight, layer.bias, self.switch
        return converted


TOY = Abilities(f"{__name__}:Toy", recipes=("tensorwise",))


def test_it_trains_and_checkpoints_exactly(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", TOY)
    weights = train(algorithm("toy"))
    assert_identical(weights, train(algorithm("toy", targets="none")))
    assert differs(weights, train(algorithm("none")))


def test_the_checker_the_planner_and_the_train_script_take_it(monkeypatch, capsys):
    monkeypatch.setitem(BACKENDS, "toy", TOY)
    config = load_config("quickstart", [*SMALL, "algorithms.fp8_ckpt={fp8: {backend: toy}, budget: 1GiB}"])
    preflight(config, "quickstart")
    assert run(config).state.timestamp.batch == 4
    assert "toy (a toy)" in capsys.readouterr().err
