"""Every algorithm and optimizer that a YAML can name resumes to the unbroken run's weights."""

import pytest

from composer_ext.train.config.components import CLASSES
from tests.parallel.jobs import EVAL, gap, on_ranks, settings, train

ADAMW = {"name": "decoupled_adamw", "lr": 1e-2}
CLIPPING = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1}}
SWA = {"swa_start": "0.2dur", "swa_end": "0.8dur", "update_interval": "1ba"}
ALGORITHMS = {
    "ema": {"ema": {"half_life": "2ba"}},
    "gradient_clipping": CLIPPING,
    "layer_freezing": {"layer_freezing": {"freeze_start": 0.0}, **CLIPPING},
    "low_precision_layernorm": {"low_precision_layernorm": {}},
    "sam": {"sam": {"interval": 2}},
    "swa": {"swa": SWA},
    "swa with its own schedule": {"swa": {**SWA, "schedule_swa_lr": True}},
}
OPTIMIZERS = [
    {**ADAMW, "amsgrad": True, "param_groups": [{"param_str_match": "norm", "lr": 0.1}], "disable_grad": "wpe"},
    {"name": "decoupled_lionw", "lr": 1e-3, "weight_decay": 1e-4},
    {"name": "decoupled_sgdw", "lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    {"name": "adam_mini", "lr": 1e-2},
]
SHARDED = {"fsdp_config": {"state_dict_type": "sharded"}}
ON_TWO_RANKS = {
    **{name: {"algorithms": ALGORITHMS[name]} for name in ("ema", "swa", "sam", "layer_freezing")},
    **{f"{name}, sharded": {"algorithms": ALGORITHMS[name], **SHARDED} for name in ("sam", "layer_freezing")},
    "layer_freezing, full": {"algorithms": ALGORITHMS["layer_freezing"], "fsdp_config": {}},
    **{optimizer["name"]: {"optimizer": optimizer, **SHARDED} for optimizer in OPTIMIZERS},
}


def gap_after_resume(folder, keys):
    """The checkpoint is within the second epoch, and the run ends within the third."""
    keys = {
        "optimizer": ADAMW,
        "scheduler": {"name": "cosine"},
        "max_duration": "5ba",
        "model": {"n_layers": 1},
        **keys,
    }
    keys |= {"train_subset_num_batches": 2, "global_train_batch_size": 4, "save_interval": "3ba"}
    unbroken = train(settings(**keys, save_folder=str(folder / "first")))
    [checkpoint] = (folder / "first").glob("ep1-ba3*")
    return gap(train(settings(**keys, save_folder=str(folder / "second"), load_path=str(checkpoint))), unbroken)


@pytest.mark.parametrize("name", sorted({*CLASSES["algorithms"], *ALGORITHMS}))
def test_each_algorithm_resumes_exactly(tmp_path, name):
    assert gap_after_resume(tmp_path, {"algorithms": ALGORITHMS[name]}) == 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer["name"])
def test_each_optimizer_resumes_exactly(tmp_path, optimizer):
    assert gap_after_resume(tmp_path, {"optimizer": optimizer}) == 0


@pytest.mark.parametrize(
    "names", [["sam", "swa"], pytest.param(list(ON_TWO_RANKS), marks=pytest.mark.slow)], ids=["replicas", "all"]
)
def test_they_resume_exactly_on_two_ranks(tmp_path, names):
    jobs = {name: ON_TWO_RANKS[name] for name in names}
    gaps = on_ranks(2, {name: (gap_after_resume, tmp_path / name, keys) for name, keys in jobs.items()})
    assert gaps == dict.fromkeys(jobs, 0)


@pytest.mark.parametrize("name", ["sam", "swa", "layer_freezing"])
def test_an_unbroken_run_is_that_of_composers_own_class(monkeypatch, name):
    yaml = settings(algorithms={name: ALGORITHMS[name][name]}, optimizer=ADAMW, train_subset_num_batches=1)
    ours = train(yaml)
    monkeypatch.setattr("composer_ext.train.components.RESUMABLE", {})
    assert gap(train(yaml), ours) == 0


@pytest.mark.parametrize("keys", [{}, SHARDED], ids=["full", "sharded"])
def test_an_early_stopper_keeps_its_patience(tmp_path, keys):
    """The loss never falls by `min_delta`, so the run stops after batch 4."""
    stopper = {"monitor": "LanguageCrossEntropy", "dataloader_label": "eval", "min_delta": 99, "patience": "2ba"}
    yaml = settings(max_duration="8ba", save_interval="1ba", model={"n_layers": 1}, **EVAL, **keys)
    stopping = {**yaml, "callbacks": {"early_stopper": stopper}}
    unbroken = train({**stopping, "save_folder": str(tmp_path)})
    assert gap(train({**stopping, "load_path": str(next(tmp_path.glob("ep0-ba3*")))}), unbroken) == 0
    # It can join a run whose checkpoint has no state of it.
    train({**yaml, "max_duration": "1ba", "save_folder": str(tmp_path / "plain")})
    train({**stopping, "max_duration": "2ba", "load_path": str(next(tmp_path.glob("plain/ep0-ba1*")))})
