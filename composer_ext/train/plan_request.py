"""From a YAML and the command's flags to a plan."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from composer_ext.console import notice
from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.fusion.compile_around import compiled_where_it_pays
from composer_ext.core.options import Options
from composer_ext.core.sizes import format_size, parse_size
from composer_ext.environment.gpus import GPU, find_gpu, match_gpu
from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim.build import build_optimizer
from composer_ext.parallel.layout import RankLayout
from composer_ext.planner import machine
from composer_ext.planner.hardware import CPU, GPUS_A_NODE, for_gpu
from composer_ext.planner.microbatch import Goal, find_microbatch
from composer_ext.planner.planner import Planner
from composer_ext.planner.workload import workload_for
from composer_ext.train.config.run import RunConfig
from composer_ext.train.context import run_context
from composer_ext.train.models.build import build_model


@dataclass(frozen=True)
class PlanRequest:
    """None stands for what the YAML or this machine says."""

    budget: str | None = None
    gpu: str | None = None
    world_size: int | None = None
    microbatch: Goal | None = None
    reserve: float | None = None


def prepare(config: RunConfig, request: PlanRequest) -> tuple[Planner, int]:
    """The planner for the microbatch size that was given or found, and the budget in bytes."""
    # The plan is for a budget, so llm-foundry's checkpointing keys give way to it as they would in training.
    given = config.algorithms.get("fp8_ckpt", {"fp8": {"backend": "none"}}) or {}
    given = {**given, "budget": request.budget or given.get("budget") or "auto"}
    config = config.model_copy(update={"algorithms": {**config.algorithms, "fp8_ckpt": given}})
    assert config.fp8_ckpt is not None
    gpu = _gpu(request.gpu, config.fp8_ckpt)
    options = _runnable(config.fp8_ckpt, gpu)
    world_size = request.world_size or max(torch.cuda.device_count(), 1)
    ranks_per_node = min(world_size, GPUS_A_NODE)
    context = run_context(config, RankLayout.of(config.fsdp_config, world_size, ranks_per_node))
    hardware = for_gpu(gpu, context.ranks.ranks_in_a_collective) if gpu else CPU
    if request.reserve is not None:
        hardware = replace(hardware, reserve=request.reserve)
    budget = _budget(str(options.budget), gpu, ranks_per_node)

    # Stand-ins: the tokenizer would have to be downloaded, and only says where documents end.
    model = build_model(config.model, meta=True, weights=False, eos_token_id=0)
    if gpu:
        options = compiled_where_it_pays(options, model)
    optimizer = build_optimizer(config.optimizer, model)

    @cache
    def planner_for(size: int) -> Planner:
        job = workload_for(replace(context, microbatch_size=size), options, model, [optimizer], hardware)
        return Planner(job, options)

    size = context.microbatch_size
    if goal := request.microbatch or ("largest" if config.device_train_microbatch_size == "auto" else None):
        notice(f"Looking for the {goal} microbatch. Each size that is tried takes a plan of its own.")
        size = find_microbatch(planner_for, context.device_batch_size, budget, goal)
    return planner_for(size), budget


def _gpu(name: str | None, options: Options) -> GPU | None:
    if name is not None:
        return None if name.strip().lower() == "cpu" else find_gpu(name)
    if torch.cuda.is_available():
        return match_gpu(torch.cuda.get_device_name()) or find_gpu(torch.cuda.get_device_name())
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
