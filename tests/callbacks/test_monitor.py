import pytest
import torch
from composer import Callback
from composer.loggers import InMemoryLogger
from composer.utils import dist

from composer_ext import ComposerExtError, FP8Monitor
from composer_ext.callbacks import fp8_monitor
from composer_ext.core.fp8.range_loss import count_lost
from tests.awkward import Normed
from tests.expect import raises, warns
from tests.ranks import run_ranks
from tests.resuming import InFP8
from tests.tiny import QUICK_COMPILE, Tiny, algorithm, assert_identical, tokens, train


def logged(algorithms, model=None, **keywords):
    log = InMemoryLogger()
    weights = train(algorithms, model, loggers=log, callbacks=FP8Monitor(interval="2ba"), **keywords)
    return weights, {name: [value for _, value in points] for name, points in log.data.items()}


@pytest.mark.parametrize("settings", [{}, {"reentrant": True}, {"compile": QUICK_COMPILE}])
def test_a_planted_underflow_is_named_and_watching_changes_nothing(settings, capsys):
    def model():
        planted = Tiny()
        planted.model.blocks[1].attn.out.weight.data[0, 0] = 1e5
        return planted

    keywords = {"max_duration": "3ba"}
    weights, log = logged(algorithm(**settings), model(), **keywords)
    assert len(log["fp8/flushed/model.blocks.0.ffn.0"]) == len(log["fp8/clipped/model.blocks.0.ffn.0"]) == 2
    assert log["fp8/flushed/model.blocks.1.attn.out"][0] > 0.9 and log["fp8/flushed/model.blocks.2.ffn.0"][0] < 0.01
    assert "model.blocks.1.attn.out/weight" in capsys.readouterr().err
    assert log["fp8/most_flushed/model.blocks.1.attn.out/weight"][0] > 0.9
    assert 0.1 < log["fp8/peak_memory_gib"][0] < 24
    # A compiled block runs eagerly while it is watched, and rounds differently there.
    unwatched = train(algorithm(**settings), model(), **keywords)
    torch.testing.assert_close(weights, unwatched, rtol=0, atol=2e-3 if "compile" in settings else 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_underflow_in_an_input_and_in_a_gradient_is_named(reentrant):
    model, outlier = Tiny(), torch.ones(32).index_fill(0, torch.tensor(0), 1e12)
    model.model.blocks[0].norm_2.bias.data[0] = 1e6
    model.model.blocks[2].attn.register_forward_hook(
        lambda module, args, output: output * outlier - (output * outlier).detach()
    )
    log = logged(algorithm(reentrant=reentrant), model, max_duration="1ba")[1]
    assert log["fp8/most_flushed/model.blocks.0.ffn.0/input"][0] > 0.9
    assert log["fp8/most_flushed/model.blocks.2.attn.out/gradient"][0] > 0.8


def test_a_nan_beside_the_total_loss_and_sparse_gradients_are_fine():
    class Reports(Tiny):
        def loss(self, outputs, batch):
            return {"total": super().loss(outputs, batch), "rare": torch.tensor(torch.nan)}

    def run(**keywords):
        model = Reports()
        model.model.embed = torch.nn.Embedding(48, 32, sparse=True)
        return train(algorithm("none"), model, optimizers=torch.optim.SGD(model.parameters(), lr=0.1), **keywords)

    assert_identical(run(callbacks=FP8Monitor()), run())


def test_a_batch_that_spoilt_a_buffer_is_not_skipped():
    model = Tiny(block=Normed)
    model.model.embed.register_forward_hook(lambda module, args, output: output * torch.nan)
    with raises("not-finite", naming="batch 0"):
        train(algorithm(), model, callbacks=FP8Monitor(on_nonfinite="skip"))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_counts_are_those_of_a_real_cast(dtype):
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-14, 0, 64)
    top = torch.finfo(dtype).max
    cast = (values * (top / values.abs().max())).clamp(-top, top).to(dtype).float()
    assert count_lost(values, "tensorwise", dtype, None).tolist() == [int((cast == 0).sum()), 0, 64 * 64]
    assert count_lost(torch.tensor([[0.0, 1.0, top, 2 * top]]), "delayed", dtype, torch.ones(())).tolist() == [0, 1, 4]
    assert count_lost(values.T, "rowwise", dtype, None)[0] < 4


class Plants(Callback):
    def __init__(self, batches, what="loss", rank=0):
        self.batches, self.what, self.rank, self.weights = batches, what, rank, []

    def batch_start(self, state, logger):
        self.weights.append({name: value.clone() for name, value in state.model.state_dict().items()})

    def before_backward(self, state, logger):
        if state.timestamp.batch in self.batches and dist.get_global_rank() == self.rank:
            if self.what == "loss":
                state.loss = state.loss + torch.nan  # Its gradients are finite.
            else:
                state.outputs.register_hook(lambda gradient: gradient * torch.inf)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_planted_nan_stops_the_run_before_the_update_and_any_save(what, tmp_path):
    model, plants = Tiny(), Plants([2], what)
    saving = {"save_folder": str(tmp_path), "save_interval": "1ba", "save_filename": "{batch}.pt"}
    with raises("not-finite", naming=f"{what} of batch 2"):
        train(algorithm(), model, callbacks=[plants, FP8Monitor()], **saving)
    assert_identical(model.state_dict(), plants.weights[2])
    assert {path.name for path in tmp_path.glob("?.pt")} == {"1.pt", "2.pt"}


def test_if_asked_the_batch_is_skipped_and_the_run_stays_in_bf16_across_a_resume(tmp_path):
    plants, spy = Plants([1], "gradient"), InFP8()
    saving = {"save_folder": str(tmp_path), "save_interval": "1ba", "save_filename": "{batch}.pt"}
    with warns("batch-skipped", naming="batch 1"):
        weights = train(algorithm(), callbacks=[plants, spy, FP8Monitor(on_nonfinite="skip")], **saving)
    assert spy.train == [True, True, False, False]
    assert_identical(plants.weights[2], plants.weights[1])
    with warns("fp8-abandoned"):
        assert_identical(train(algorithm(), load_path=str(tmp_path / "2.pt")), weights)


@pytest.mark.filterwarnings("ignore:.*batch-skipped")
def test_skipping_does_not_go_on_for_ever():
    with raises("not-finite", naming="batch 3"):
        train(algorithm(), callbacks=[Plants(range(9)), FP8Monitor(on_nonfinite="skip")])


def one_rank_goes_wrong():
    batches, outcomes = list(tokens().split(4)), []
    try:
        train(algorithm(), train_dataloader=batches, callbacks=[Plants([1], rank=1), FP8Monitor()])
    except ComposerExtError as error:
        outcomes.append((error.id, "batch 1" in error.problem))
    spy = InFP8()
    train(algorithm(), train_dataloader=batches, callbacks=[Plants([1], rank=1), spy, FP8Monitor(on_nonfinite="skip")])
    return [*outcomes, spy.train]


def test_all_ranks_decide_alike():
    assert run_ranks(2, one_rank_goes_wrong) == [[("not-finite", True), [True, True, False, False]]] * 2


def test_allocation_retries_get_a_warning_that_says_what_to_change(monkeypatch):
    monkeypatch.setattr(fp8_monitor, "_peak_and_retries", lambda on_gpu: (2**30, 5))
    with warns("allocation-retries", naming="5") as caught:
        assert logged(algorithm())[1]["fp8/allocation_retries"] == [5, 5]
    assert sum("[allocation-retries]" in str(warning.message) for warning in caught) == 1
