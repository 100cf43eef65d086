"""tests/te/test_checker.py shows that TE's real layers are recognised."""

from composer.utils import FSDP2Config, FSDPConfig
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from composer_ext.compat.stock_fp8 import reentrant_and_by_te, wraps_torch_checkpoint


def test_torchs_wrapper_is_told_apart_by_the_function_that_it_calls():
    layer = nn.Linear(2, 2)
    assert wraps_torch_checkpoint(checkpoint_wrapper(layer))
    assert not wraps_torch_checkpoint(checkpoint_wrapper(layer, checkpoint_fn=lambda module, x: module(x)))
    assert not wraps_torch_checkpoint(layer)


def test_only_fsdp1_can_be_reentrant_or_use_tes_checkpoint():
    assert reentrant_and_by_te(FSDPConfig()) == (True, False)
    by_te = FSDPConfig(activation_checkpointing_reentrant=False, te_checkpoint_wrapper=True)
    assert reentrant_and_by_te(by_te) == (False, True)
    assert reentrant_and_by_te(FSDP2Config(activation_checkpointing=True)) == (False, False)
