"""transformers' mixtures of experts through the train script: two ranks against one process."""

from functools import cache

import pytest
import torch
from composer import Callback
from composer.loggers import LoggerDestination

from tests.mixtures import AVAILABLE, FAMILIES, mixture
from tests.parallel.jobs import gap, on_ranks, settings, train

# With two tokens in a microbatch and one expert for each, most of eight experts are idle.
MODELS = {family: {"experts": 8, "top_k": 1} for family in AVAILABLE} | {"two experts": {"experts": 2, "top_k": 1}}
MODELS["split"] = {"experts": 8, "top_k": 1, "output_router_logits": False}
LAYOUTS = {"FSDP": {"fsdp_config": {}}, "DDP": {}}


def job(folder, **keys):
    """Microbatches are alike on both sides, since the auxiliary loss is no sum over samples."""
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "pretrained": True}
    optimizer = {"name": "decoupled_sgdw", "lr": 0.1, "momentum": 0.9, "weight_decay": 9e-4}
    sizes = {"max_seq_len": 2, "global_train_batch_size": 4, "device_train_microbatch_size": 1, "max_duration": "2ba"}
    return settings(model={**model, "init_device": "meta"}, **{"optimizer": optimizer} | sizes | keys)


class Watch(LoggerDestination):
    """For each step: how many parameters have no gradient, the logged norm, and plain torch's."""

    def __init__(self):
        self.idle, self.logged, self.norms = [], [], []

    def fit_start(self, state, logger):
        logger.destinations = (*logger.destinations, self)

    def log_metrics(self, metrics, step=None):
        if "grad_norm" in metrics:
            self.logged.append((step, float(metrics["grad_norm"])))

    def after_train_batch(self, state, logger):
        gradients = [it.grad for it in state.model.parameters()]
        self.idle.append(sum(it is None for it in gradients))
        if not state.fsdp_enabled:
            self.norms.append(torch.nn.utils.get_total_norm([it for it in gradients if it is not None]).item())


def watched(yaml):
    return train(yaml, [watch := Watch()]), watch


def assert_same_run(actual, expected):
    (result, seen), (alone, seen_alone) = actual, expected
    assert gap(result, alone) < 1e-5
    assert seen.idle == seen_alone.idle
    for watch in (seen, seen_alone):
        assert dict(watch.logged) == pytest.approx(dict(enumerate(seen_alone.norms)), rel=1e-5)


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
    for layout, keys in LAYOUTS.items():
        jobs["split", layout] = (watched, job(folders["split"], cp_config={"context_parallel_degree": 2}, **keys))
        jobs["grouped", layout] = (watched, job(folders["mixtral"], fp8_ckpt={"fp8": {"backend": "none"}}, **keys))
    return on_ranks(2, jobs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*FAMILIES, "two experts"])
def test_two_ranks_match_one_process_idle_experts_included(folders, two_ranks, name, layout):
    assert_same_run(two_ranks[name, layout], one_process(folders[name]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_so_do_two_ranks_that_split_each_sequence(folders, two_ranks, layout):
    assert_same_run(two_ranks["split", layout], one_process(folders["split"]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_so_do_two_ranks_whose_experts_run_grouped(folders, two_ranks, layout):
    assert_same_run(two_ranks["grouped", layout], one_process(folders["mixtral"]))


def test_some_listed_experts_are_idle_in_these_runs(folders):
    result, watch = one_process(folders["mixtral"])
    assert all(watch.idle) == any(".experts.0." in name for name in result.weights)


@pytest.mark.slow
def test_grouped_and_checkpointed_experts_match_one_process(folders):
    options = {"fp8": {"backend": "none"}, "checkpoint": {"reentrant": True}}
    jobs = {name: job(folders[name], fp8_ckpt=options, fsdp_config={}) for name in AVAILABLE}
    for name, result in on_ranks(2, jobs).items():
        assert gap(result, one_process(folders[name])[0]) < 1e-5


@pytest.mark.slow
def test_a_checkpoint_resumes_though_an_expert_has_had_no_gradient(folders, tmp_path):
    optimizers = {"sharded": "adamw", "full": "decoupled_lionw"}
    jobs = {form: (resumed, folders["mixtral"], tmp_path / form, form, name) for form, name in optimizers.items()}
    assert on_ranks(2, jobs) == {"sharded": 0, "full": 0}


def adam_mini_resumed(folder, saves, form):
    """The second moments of an unbroken run, and of one resumed from a moment for each element of the routers."""

    def moments(partition, **keys):
        optimizer = {"name": "adam_mini", "lr": 1e-12, "partition": partition}
        yaml = job(folder, optimizer=optimizer, fsdp_config={"state_dict_type": form}, **keys)
        train(yaml, [reader := Moments()])
        return reader.found

    moments({"mlp.gate": "element"}, max_duration="1ba", save_folder=str(saves))
    return moments(None), moments(None, load_path=str(saves / ("ep0-ba1" if form == "sharded" else "ep0-ba1-rank0.pt")))


class Moments(Callback):
    def fit_end(self, state, logger):
        self.found = [state.optimizers[0].state[it]["exp_avg_sq"].full_tensor() for it in state.model.parameters()]


@pytest.mark.slow
def test_adam_minis_state_of_the_first_release_resumes_sharded(folders, tmp_path):
    jobs = {form: (adam_mini_resumed, folders["deepseek_v3"], tmp_path / form, form) for form in ("full", "sharded")}
    for unbroken, migrated in on_ranks(2, jobs).values():
        torch.testing.assert_close(migrated, unbroken, rtol=1e-4, atol=0)
