"""On a GPU, reading a tensor's value makes the host wait for the device. Our code does not, in an ordinary step."""

import sys
from collections import Counter

import pytest
from composer import Callback
from torch.overrides import TorchFunctionMode

from composer_ext.callbacks.divergence import StopOnDivergence
from composer_ext.train.build import build_trainer
from tests.train.small import small

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}


class Reads(TorchFunctionMode, Callback):
    """Counts them by the package that asked, in the two steps after the guarded ones."""

    def __init__(self):
        super().__init__()
        self.by_package = Counter()

    def batch_end(self, state, logger):
        if state.timestamp.batch == 2:
            self.__enter__()
        elif state.timestamp.batch == 4:
            self.__exit__(None, None, None)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            frame = sys._getframe(1)
            while (package := frame.f_globals["__name__"].partition(".")[0]) == "torch":
                frame = frame.f_back
            self.by_package[package] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("overrides", "reads_a_step"),
    [
        ([], 0),
        (["algorithms.fp8_ckpt.checkpoint.reentrant=true", "optimizer.name=adam_mini"], 0),
        (["callbacks=[fp8_monitor]"], 1),
    ],
)
def test_only_the_monitor_reads_a_value_in_a_step(overrides, reads_a_step):
    reads = Reads()
    config = small("algorithms.fp8_ckpt.fp8.backend=emulated", "eval_loader=null", *overrides)
    trainer = build_trainer(config, callbacks=[StopOnDivergence(), reads])
    trainer.fit()
    trainer.close()
    assert reads.by_package["composer"] > 0
    assert reads.by_package["composer_ext"] == 2 * reads_a_step
