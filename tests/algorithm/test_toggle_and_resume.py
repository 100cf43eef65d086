from functools import partial

import pytest
import torch
from composer import Callback

from tests.algorithm.numerics import EMULATED
from tests.expect import raises, warns
from tests.resuming import InFP8, assert_resumes_exactly, saved_state
from tests.tiny import Tiny, algorithm, assert_identical, loader, train, trainer


@pytest.mark.parametrize(
    ("start", "stop", "recipe"),
    [
        ("2ba", "4ba", "mxfp8"),
        ("8sp", "16sp", "rowwise"),
        ("0.3dur", "0.6dur", "tensorwise"),
        ("1ep", "2ep", "tensorwise"),
        ("136tok", "272tok", "tensorwise"),
    ],
)
def test_fp8_runs_from_start_to_stop_and_never_in_eval(start, stop, recipe):
    from composer import DataSpec

    spy, data = InFP8(), DataSpec(loader(8), get_num_tokens_in_batch=lambda batch: batch.numel())
    evaluating = {"eval_dataloader": loader(4), "eval_interval": "3ba"}
    train(
        algorithm(recipe=recipe, fp8={"start": start, "stop": stop}),
        train_dataloader=data,
        max_duration="6ba",
        callbacks=spy,
        **evaluating,
    )
    assert spy.train == [False, False, True, True, False, False]
    assert spy.eval == [False, False]


@pytest.mark.parametrize(("start", "id"), [("4ba", "fp8-starts-too-late"), ("1ep", "fp8-never-started")])
def test_a_start_beyond_the_run_is_reported(start, id):
    with warns(id, naming=start):
        assert_identical(train(algorithm(fp8={"start": start})), train(None))


def test_a_time_in_tokens_is_refused_where_none_is_counted():
    with raises("tokens-not-counted"):
        train(algorithm(fp8={"stop": "10tok"}))


def test_setting_amp_fp8_is_refused_where_it_would_do_nothing():
    class Switches(Callback):
        def batch_end(self, state, logger):
            state.precision = "amp_fp8"

    with raises("precision-needs-te"):
        train(algorithm(), callbacks=Switches())


TOGGLE = {"start": "3ba", "stop": "5ba"}


@pytest.mark.parametrize(
    ("numerics", "toggle"),
    [(("none",), {}), (("emulated",), {}), *((numerics.values, TOGGLE) for numerics in EMULATED)],
)
def test_a_resumed_run_equals_an_unbroken_one(numerics, toggle, tmp_path):
    assert_resumes_exactly(partial(algorithm, *numerics, fp8=toggle), tmp_path)


def checkpoint(algorithms, folder):
    train(algorithms, max_duration="2ba", save_folder=str(folder), save_filename="saved.pt")
    return str(folder / "saved.pt")


def test_the_checkpoint_loads_into_the_unconverted_model(tmp_path):
    state = saved_state(checkpoint(algorithm(), tmp_path))
    assert list(state["model"]) == list(Tiny().state_dict())
    assert all(type(value) is torch.Tensor for value in state["model"].values())
    assert dict(state["algorithms"])["FP8Checkpointing"]["format_version"] == 1


@pytest.mark.parametrize(
    ("before", "after", "naming", "in_fp8"),
    [
        (lambda: None, algorithm, "emulated", True),
        (algorithm, partial(algorithm, "none"), "none", False),
        (algorithm, partial(algorithm, recipe="rowwise"), "rowwise", True),
        (algorithm, partial(algorithm, fp8={"bf16_blocks": 0}), "12", False),
    ],
)
def test_a_change_at_a_resume_is_named(before, after, naming, in_fp8, tmp_path):
    path, spy = checkpoint(before(), tmp_path), InFP8()
    with warns("numerics-changed", naming):
        train(after(), load_path=path, callbacks=spy)
    assert spy.train == [in_fp8] * 2


def test_a_later_format_is_refused():
    fp8_ckpt = algorithm()
    trainer(fp8_ckpt).close()
    with raises("newer-format"):
        fp8_ckpt.load_state_dict(fp8_ckpt.state_dict() | {"format_version": 2})
