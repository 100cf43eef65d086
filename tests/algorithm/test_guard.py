"""The comparison of recomputes with their forwards."""

import itertools

import pytest
import torch
from composer import Callback
from torch.utils._python_dispatch import TorchDispatchMode

from composer_ext.algorithm import fp8_checkpointing
from composer_ext.core import transform
from composer_ext.core.recompute.tensors import take_tensors
from composer_ext.errors import ComposerExtError
from tests.expect import raises
from tests.ranks import run_ranks
from tests.stateful import Hidden, model, non_deterministic, train, with_hidden_state
from tests.tiny import Block, algorithm, assert_identical, differs, loader, tokens, trainer

MODES = pytest.mark.parametrize("reentrant", [False, True])


@MODES
@pytest.mark.parametrize("backend", ["none", "emulated"])
def test_a_recompute_that_differs_stops_the_run_before_the_update_and_names_the_block(backend, reentrant):
    built = with_hidden_state()
    with raises("recompute-mismatch", naming="`model.blocks.1`"):
        train(algorithm(backend, reentrant=reentrant), built)
    assert_identical(built.state_dict(), model(Hidden).state_dict())


def test_it_looks_again_at_an_interval(monkeypatch):
    monkeypatch.setattr(fp8_checkpointing, "_GUARD_INTERVAL", 4)

    class Starts(Callback):
        def batch_start(self, state, logger):
            if state.timestamp.batch == 2:
                state.model.model.blocks[0].scales = itertools.cycle([1, 2])

    run = trainer(algorithm("none"), model(Hidden), callbacks=Starts(), max_duration="6ba")
    with raises("recompute-mismatch", naming="`model.blocks.0`"):
        run.fit()
    run.close()
    assert run.state.timestamp.batch == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["none", "emulated"])
def test_a_kernel_that_adds_in_any_order_is_let_through(backend, dtype, monkeypatch):
    monkeypatch.setattr(transform, "autocast_dtype", lambda _: dtype if dtype.itemsize == 2 else None)

    def run():
        built = non_deterministic(dtype)
        applied = transform.transform(built, algorithm(backend).options)
        applied.guard.arm()
        applied.forward_backward(lambda: built(tokens(4)).float().square().mean())
        assert not applied.guard.mismatches("cpu").any()
        return {name: parameter.grad for name, parameter in built.named_parameters()}

    assert differs(run(), run())


def stopped_by():
    built = with_hidden_state() if torch.distributed.get_rank() == 1 else model(Hidden)
    run = trainer(algorithm("none"), built, train_dataloader=list(loader()))
    with pytest.raises(ComposerExtError) as caught:
        run.fit()
    assert_identical(built.state_dict(), model(Hidden).state_dict())
    return caught.value.id, "`model.blocks.1`" in str(caught.value)


@pytest.mark.slow
def test_a_mismatch_on_one_rank_stops_every_rank():
    assert run_ranks(2, stopped_by) == [("recompute-mismatch", True)] * 2


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.bytes, self.flops = [], 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.append(operation.overloadpacket.__name__)
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.bytes += sum(tensor.nbytes for tensor in take_tensors((args, result))[0])
        if self.names[-1] in ("mm", "addmm"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return result


@MODES
def test_it_reads_nothing_on_the_host_and_unarmed_it_computes_nothing(reentrant):
    built = model(Block)
    applied = transform.transform(built, algorithm("none", reentrant=reentrant).options)
    for armed in (True, False):
        applied.guard.arm(armed)
        with Operations() as operations:
            applied.forward_backward(lambda: built(torch.zeros(2, 5, dtype=torch.long)).sum())
        assert not {"_local_scalar_dense", "equal"} & set(operations.names)
        assert ("take" in operations.names) == armed


@pytest.mark.parametrize("backend", ["none", "emulated"])
def test_by_count_it_costs_under_half_a_percent_of_a_run(backend):
    built = model(Block, dropout=0.0)  # So that an unguarded recompute stops before the last matmul.
    applied = transform.transform(built, algorithm(backend).options)

    def work(armed):
        applied.guard.arm(armed)
        with Operations() as operations:
            applied.forward_backward(lambda: built(tokens(4, 64)).sum())
        return torch.tensor([operations.flops, operations.bytes, len(operations.names)])

    more = work(True) / work(False) - 1
    assert more.any() and (more / fp8_checkpointing._GUARD_INTERVAL < 0.005).all()
