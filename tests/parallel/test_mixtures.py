"""transformers' mixtures of experts through the train script: two ranks against one process."""

from functools import cache

import pytest
from composer import Callback

from tests.mixtures import AVAILABLE, FAMILIES, mixture
from tests.parallel.jobs import gap, on_ranks, settings, train

# With two tokens in a microbatch and one expert for each, most of eight experts are idle.
MODELS = {family: {"experts": 8, "top_k": 1} for family in AVAILABLE} | {"two experts": {"experts": 2, "top_k": 1}}
LAYOUTS = {"FSDP": {"fsdp_config": {}}, "DDP": {}}


def job(folder, **keys):
    """Microbatches are alike on both sides, since the auxiliary loss is no sum over samples."""
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "pretrained": True}
    optimizer = {"name": "decoupled_sgdw", "lr": 0.1, "momentum": 0.9, "weight_decay": 9e-4}
    sizes = {"max_seq_len": 2, "global_train_batch_size": 4, "device_train_microbatch_size": 1, "max_duration": "2ba"}
    return settings(model={**model, "init_device": "meta"}, **{"optimizer": optimizer} | sizes | keys)


class Idle(Callback):
    """How many parameters end each step with no gradient."""

    def __init__(self):
        self.counts = []

    def after_train_batch(self, state, logger):
        self.counts.append(sum(it.grad is None for it in state.model.parameters()))


def watched(yaml):
    return train(yaml, [watch := Idle()]), watch.counts


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp("mixture") for name in MODELS}
    for name, keys in MODELS.items():
        mixture(name if name in AVAILABLE else "mixtral", vocab_size=257, **keys).save_pretrained(made[name])
    return made


@cache
def one_process(folder):
    return watched(job(folder))


def resumed(folder, saves, form, optimizer):
    """After one step, some experts have never had a gradient."""
    keys = {"optimizer": {"name": optimizer}, "fsdp_config": {"state_dict_type": form}}
    unbroken = train(job(folder, **keys, save_folder=str(saves), save_interval="1ba"))
    path = saves / ("ep0-ba1" if form == "sharded" else "ep0-ba1-rank0.pt")
    return gap(train(job(folder, **keys, load_path=str(path))), unbroken)


@pytest.fixture(scope="module")
def two_ranks(folders):
    jobs = {(name, it): (watched, job(folders[name], **keys)) for name in MODELS for it, keys in LAYOUTS.items()}
    return on_ranks(2, jobs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*FAMILIES, "two experts"])
def test_two_ranks_match_one_process_idle_experts_included(folders, two_ranks, name, layout):
    (expected, idle), (result, idle_on_ranks) = one_process(folders[name]), two_ranks[name, layout]
    assert gap(result, expected) < 1e-5
    assert idle_on_ranks == idle


def test_some_listed_experts_are_idle_in_these_runs(folders):
    result, idle = one_process(folders["mixtral"])
    assert all(idle) == any(".experts.0." in name for name in result.weights)


@pytest.mark.slow
def test_grouped_and_checkpointed_experts_match_one_process(folders):
    options = {"fp8": {"backend": "none"}, "checkpoint": {"reentrant": True}}
    jobs = {name: job(folders[name], fp8_ckpt=options, fsdp_config={}) for name in AVAILABLE}
    for name, result in on_ranks(2, jobs).items():
        assert gap(result, train(job(folders[name], fp8_ckpt=options))) < 1e-5


@pytest.mark.slow
def test_a_checkpoint_resumes_though_an_expert_has_had_no_gradient(folders, tmp_path):
    optimizers = {"sharded": "adamw", "full": "decoupled_lionw"}
    jobs = {form: (resumed, folders["mixtral"], tmp_path / form, form, name) for form, name in optimizers.items()}
    assert on_ranks(2, jobs) == {"sharded": 0, "full": 0}
