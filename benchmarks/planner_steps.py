"""Real steps at a budget midway between full and no checkpointing: python -m benchmarks.planner_steps [--compiled]

Eager, the plan meets full checkpointing and the fewest whole blocks that fit. Compiled, it gets the peak of the
activation_memory_budget nearest to midway, and meets that. A step is forward, backward and AdamW. The variants take
turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from composer_ext.core.transform import transform
from composer_ext.optim.build import build_optimizer
from composer_ext.planner.planner import Planner
from composer_ext.train.config.load import load_config
from composer_ext.train.config.run import RunConfig
from composer_ext.train.models.build import build_model
from composer_ext.train.plan_request import PlanRequest, prepare
from tests.memory import peak_bytes

SHARES = (0.25, 0.35, 0.45, 0.55, 0.65)  # The planner tries none of these.


def variants(planner: Planner, blocks: int, compiled: bool) -> tuple[int, dict[str, dict[str, Any]]]:
    def peak(checkpoint: dict[str, Any]) -> int:
        return planner.estimate(planner.options.updated({"checkpoint": checkpoint})).peak

    found: dict[str, dict[str, Any]] = {"full": {"targets": "all"}, "none": {"targets": "none"}}
    budget = (peak(found["full"]) + peak(found["none"])) // 2
    if compiled:
        peers = [{"targets": "none", "activation_memory_budget": share} for share in SHARES]
        found["peer"] = min(peers, key=lambda peer: abs(peak(peer) - budget))
        budget = peak(found["peer"])
    else:
        found["peer"] = next(peer for k in range(blocks + 1) if peak(peer := {"targets": f"first-{k}"}) <= budget)
    return budget, found | {"plan": planner.plan(budget).settings["checkpoint"]}


def stepper(config: RunConfig, planner: Planner, checkpoint: dict[str, Any]) -> tuple[Callable[[], None], int]:
    model = build_model(config.model, meta=False)
    optimizer = build_optimizer(config.optimizer, model)
    applied = transform(model, planner.options.updated({"checkpoint": checkpoint}))
    tokens = torch.randint(model.vocab_size, (config.global_train_batch_size, config.max_seq_len))
    batch = {"input_ids": tokens, "labels": tokens}

    def step() -> None:
        applied.forward_backward(lambda: model.loss(model(batch), batch))
        optimizer.step()
        optimizer.zero_grad()

    step()
    resident = 3 * sum(parameter.nbytes for parameter in model.parameters())  # With AdamW's two moments.
    return step, resident + peak_bytes(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--cpu-time", action="store_true", help="time by process CPU time, for a busy machine")
    arguments = parser.parse_args()
    overrides = [f"model.d_model={arguments.width}", f"model.n_heads={arguments.width // 64}"]
    overrides += [f"model.n_layers={arguments.blocks}", f"max_seq_len={arguments.length}", "global_train_batch_size=4"]
    options = {"fp8": {"backend": "none"}, "compile": arguments.compiled}
    config = load_config(
        "quickstart", [*overrides, "algorithms.fp8_ckpt=null", f"algorithms.fp8_ckpt={json.dumps(options)}"]
    )
    planner = prepare(config, PlanRequest(gpu="cpu", reserve=0))[0]
    budget, checkpoints = variants(planner, arguments.blocks, arguments.compiled)

    runs = {name: stepper(config, planner, checkpoint) for name, checkpoint in checkpoints.items()}
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.steps):
        for name, (step, _) in runs.items():
            started = clock()
            step()
            seconds[name].append(clock() - started)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"Budget: {budget / 2**20:.1f} MiB, with no reserve.\n")
    print("| Variant | `checkpoint` | Measured peak | Step | Its time over the plan's |\n|---|---|---|---|---|")
    for name, (_, peak) in runs.items():
        figures = f"{peak / 2**20:.1f} MiB | {medians[name] * 1e3:.0f} ms | {medians[name] / medians['plan']:.3f}"
        print(f"| {name} | `{json.dumps(checkpoints[name])}` | {figures} |")


if __name__ == "__main__":
    main()
