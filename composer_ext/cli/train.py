"""`composer-ext train`."""

import math
import os
import time
from typing import TYPE_CHECKING

from composer_ext.cli.arguments import Overrides, Yaml
from composer_ext.console import notice
from composer_ext.environment.launch import Launch, find_launch
from composer_ext.errors import ComposerExtError

if TYPE_CHECKING:
    from composer_ext.train.config.run import RunConfig

_SECONDS_FOR_FIRST_RANK = 3


def train(yaml: Yaml, overrides: Overrides = None) -> None:
    """Train the model that a YAML describes.

    On several GPUs: composer -c composer-ext train YAML

    Under SLURM, with one task for each GPU: srun composer-ext train YAML
    """
    from composer_ext.train.config.load import load_config
    from composer_ext.train.preflight.gate import preflight

    launch = find_launch(os.environ)
    os.environ.update(launch.variables)
    if launch.variables.get("RANK") == "0":
        notice("SLURM: waiting for all {WORLD_SIZE} tasks at {MASTER_ADDR}:{MASTER_PORT}.".format_map(launch.variables))
    try:
        config = load_config(yaml, overrides or [])
        _require_one_layout(config, launch)
        preflight(config, yaml, overrides or [])
    except ComposerExtError:
        # Every rank finds the same mistake. The launcher ends the others once the first has said so.
        if os.environ.get("LOCAL_RANK", "0") != "0" and not launch.variables:
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        raise

    # Only now: importing Composer is slow, and fails beside a broken Transformer Engine.
    from composer_ext.train.run import run

    run(config)


def _require_one_layout(config: "RunConfig", launch: Launch) -> None:
    """By default, hybrid sharding shards within a node. Under srun, the ranks may not agree on what a node holds."""
    if config.fsdp_config is None or not launch.tasks_per_node:
        return
    counts, world_size = sorted({*launch.tasks_per_node}), sum(launch.tasks_per_node)
    fsdp, sizes = config.fsdp_config, {*counts, int(launch.variables["LOCAL_WORLD_SIZE"])}
    # A node of one rank and a node of all ranks fit any world, and give one layout unless it depends on the node.
    if len(sizes) > 1 and fsdp.degrees(world_size, 1) != fsdp.degrees(world_size, world_size):
        cause = "Each task sees one GPU, and so counts as a node."
        if len(counts) > 1:
            cause = f"The nodes have from {counts[0]} to {counts[-1]} tasks."
        raise ComposerExtError(
            f"{fsdp.sharding_strategy} can't tell how many ranks should share a replica.",
            cause,
            f"Set fsdp_config.data_parallel_shard_degree={math.gcd(*counts)}, or another divisor of {world_size}.",
            id="fsdp-degrees",
        )
