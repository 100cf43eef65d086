"""From a YAML and the command's flags to a plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from composer_ext.console import notice
from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.fusion.compile_around import compiled_where_it_pays
from composer_ext.core.options import Options
from composer_ext.core.sizes import format_size, parse_size
from composer_ext.environment.gpus import GPU, find_gpu
from composer_ext.environment.run_spec import without_fp8
from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim.build import build_optimizer
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.planner import machine
from composer_ext.planner.advice import OverBudgetError, higher_degree, tokens_too_many
from composer_ext.planner.hardware import CPU, GPUS_A_NODE, for_gpu
from composer_ext.planner.microbatch import Goal, find_microbatch
from composer_ext.planner.planner import Planner
from composer_ext.planner.workload import Workload, context_degrees, workload_for
from composer_ext.train.config.run import RunConfig
from composer_ext.train.context import prepare_model, run_context
from composer_ext.train.models.build import build_model
from composer_ext.train.models.language_model import LanguageModel

# With this many times the tokens that fit, no search among plans can help.
_CLEARLY_TOO_MANY = 1.25


@dataclass(frozen=True)
class PlanRequest:
    """None stands for what the YAML or this machine says."""

    budget: str | None = None
    gpu: str | None = None
    world_size: int | None = None
    microbatch: Goal | None = None
    reserve: float | None = None


def prepare(config: RunConfig, request: PlanRequest) -> tuple[Planner, int]:
    """The planner for the microbatch size and context-parallel degree that were given or found, and the budget."""
    # The plan is for a budget, so llm-foundry's checkpointing keys give way to it as they would in training.
    given = config.algorithms.get("fp8_ckpt", {"fp8": {"backend": "none"}}) or {}
    given = {**given, "budget": request.budget or given.get("budget") or "auto"}
    config = config.model_copy(update={"algorithms": {**config.algorithms, "fp8_ckpt": given}})
    # Stand-ins: the tokenizer would have to be downloaded, and only says where documents end.
    model = build_model(config.model, meta=True, weights=False, eos_token_id=0)
    prepare_model(model, config)
    run = PlannedRun(config, request, model)

    @cache
    def planner_for(degree: int, size: int) -> Planner:
        return Planner(run.workload(degree, size), run.options)

    degree = config.context_parallel_degree
    if config.cp_config is None:  # With fewer samples than ranks, sequences must be split.
        length = run_context(config, RankLayout()).sequence_length
        degree = min(context_degrees(run.model, length, run.world_size, config.global_train_batch_size), default=1)
    goal = request.microbatch or ("largest" if config.device_train_microbatch_size == "auto" else None)
    size = 1 if goal else run.context(degree).microbatch_size
    if config.cp_config is None and run.gpu:
        degree = _degree_that_fits(lambda degree: planner_for(degree, size), degree, run.budget)
    if goal:
        notice(f"Looking for the {goal} microbatch. Each size that is tried takes a plan of its own.")
        size = find_microbatch(partial(planner_for, degree), run.context(degree).device_batch_size, run.budget, goal)
    return planner_for(degree, size), run.budget


class PlannedRun:
    """A config on the machines that a request names. `model` is the config's, on the meta device."""

    def __init__(self, config: RunConfig, request: PlanRequest, model: LanguageModel) -> None:
        self.config, self.model, self._request = config, model, request
        options = config.block_options or without_fp8(config.compile_config)
        self.gpu = _gpu(request.gpu, options)
        options = _runnable(options, self.gpu)
        self.options = compiled_where_it_pays(options, model) if self.gpu else options
        self.world_size = request.world_size or max(torch.cuda.device_count(), 1)
        self._ranks_per_node = min(self.world_size, GPUS_A_NODE)
        self.budget = _budget(options.budget or "auto", self.gpu, self._ranks_per_node)
        self._optimizer = build_optimizer(config.optimizer, model)

    def context(self, degree: int) -> RunContext:
        ranks = RankLayout.of(self.config.fsdp_config, self.world_size, self._ranks_per_node, 0, degree)
        return run_context(self.config, ranks)

    def workload(self, degree: int, size: int) -> Workload:
        """For a context-parallel degree and a microbatch size."""
        context, hardware = replace(self.context(degree), microbatch_size=size), CPU
        if self.gpu:
            here = self._request.gpu is None and torch.cuda.is_available()
            host = machine.host_memory(self._ranks_per_node) if here else machine.assumed_host_memory(self.gpu)
            hardware = for_gpu(self.gpu, context.ranks, host)
        if self._request.reserve is not None:
            hardware = replace(hardware, reserve=self._request.reserve)
        return workload_for(context, self.options, self.model, [self._optimizer], hardware)


def _degree_that_fits(planner_for: Callable[[int], Planner], degree: int, budget: int) -> int:
    """Sequences are split further only where even one sample would not fit: a smaller microbatch costs less."""
    while (planner := planner_for(degree)).job.higher_degrees:
        factor = tokens_too_many(planner.job, budget, planner.with_few_activations())
        if factor < _CLEARLY_TOO_MANY:
            try:
                planner.plan(budget)
                break
            except OverBudgetError as error:
                factor = tokens_too_many(planner.job, budget, error.smallest)
        if not planner.job.samples < factor < math.inf:
            break
        degree = higher_degree(planner.job, factor)
    return degree


def _gpu(name: str | None, options: Options) -> GPU | None:
    if name is not None:
        return None if name.strip().lower() == "cpu" else find_gpu(name)
    if torch.cuda.is_available():
        return machine.gpu_here()
    if not BACKENDS[options.fp8.fallback or options.fp8.backend].needs_fp8_gpu:
        return None
    warn(
        f"There is no GPU here, and `backend: {options.fp8.backend}` needs one. Planning for an H100; see --gpu.",
        id="gpu-assumed",
    )
    return find_gpu("h100")


def _runnable(options: Options, gpu: GPU | None) -> Options:
    """The options on the backend that the run would end up with."""
    if gpu and gpu.fp8_tflops:
        return options
    for backend in filter(None, (options.fp8.backend, options.fp8.fallback)):
        if not BACKENDS[backend].needs_fp8_gpu:
            if backend != options.fp8.backend:
                warn(
                    f"`backend: {options.fp8.backend}` can't run there. Planning for the fallback, {backend}.",
                    id="fallback",
                )
            return options.updated({"fp8": {"backend": backend} | ({"fallback": None} if options.fp8.fallback else {})})
    raise ComposerExtError(
        f"`backend: {options.fp8.backend}` can't run on {f'the {gpu.title}' if gpu else 'a CPU'}.",
        "It has no FP8 arithmetic.",
        "Add algorithms.fp8_ckpt.fp8.backend=none, or name another GPU with --gpu.",
        id="backend-needs-fp8-gpu",
    )


def _budget(text: str, gpu: GPU | None, ranks_per_node: int) -> int:
    if text == "auto":
        return machine.available_on(gpu) if gpu else machine.available_memory(False, ranks_per_node)
    if gpu and parse_size(text) > gpu.memory_bytes:
        warn(
            f"The budget of {text} is more than the {format_size(gpu.memory_bytes)} that the {gpu.title} has. "
            f"`auto` gives {format_size(machine.available_on(gpu))}.",
            id="budget-above-memory",
        )
    return parse_size(text)
