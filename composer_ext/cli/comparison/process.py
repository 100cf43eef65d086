"""Run one variant in processes of its own, so that none inherits another's memory, compiled code or crash."""

import re
from dataclasses import replace

from composer_ext.cli.comparison.measurement import Measurement
from composer_ext.environment.imports import TE_MODULE
from composer_ext.environment.isolation import Raised, call_in_child, excerpt
from composer_ext.train.config.run import RunConfig

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED|MemoryError", re.IGNORECASE)


def measure_apart(
    config: RunConfig,
    steps: int,
    world_size: int,
    hide_te: bool,
    seconds: int,
    function: str = "composer_ext.cli.comparison.steps:measure",
) -> Measurement:
    """What `function(config, steps)` measures. It is given by name, as only the child may import Composer."""
    hidden = [TE_MODULE] if hide_te else []
    outcome = call_in_child(function, config, steps, seconds=seconds, ranks=world_size, hidden=hidden)
    ranks = [_failed(value) if isinstance(value, Raised) else value for values in outcome.values for value in values]
    # One rank's lack of memory is what the others fail of.
    for status in ("out of memory", "failed"):
        if found := [rank for rank in ranks if rank.status == status]:
            return found[0]
    if len(ranks) == world_size:
        return replace(ranks[0], peak_bytes=max(rank.peak_bytes or 0 for rank in ranks) or None)
    if outcome.timed_out:
        return Measurement("not run", f"It did not finish in {seconds} s.")
    if outcome.killed:
        return Measurement("out of memory", "The process was killed, as Linux does when the host's memory runs out.")
    return Measurement("failed", f"It stopped: {excerpt(outcome.ending.text)}.")


def _failed(raised: Raised) -> Measurement:
    too_large = _OUT_OF_MEMORY.search(raised.text) or (raised.ours and raised.ours.id == "model-too-large")
    return Measurement("out of memory" if too_large else "failed", excerpt(raised.text))
