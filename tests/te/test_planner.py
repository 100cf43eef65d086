"""The planner's model of TE's layers, against what the real ones keep."""

import gc
import os

import pytest
import torch
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh

from composer_ext.compat.te import GROUPS_WITH_CURRENT_SCALES
from composer_ext.core.options import Options
from composer_ext.core.transform import transform
from composer_ext.parallel.shard import shard
from composer_ext.planner.hardware import CPU
from composer_ext.planner.timeline import ROOT, Mark, Work
from composer_ext.planner.tracer import Tracer
from composer_ext.planner.workload import FSDPSetup, Workload
from tests.mixtures import mixture
from tests.planner.runs import levels
from tests.ranks import run_ranks
from tests.te.conftest import EVERY_RECIPE
from tests.tiny import Tiny, tokens


def options_for(recipe, fuse=True, **checkpoint):
    return Options(fp8={"backend": "te", "recipe": recipe, "fuse": fuse}, checkpoint=checkpoint)


def dense():
    return Tiny(width=128, dropout=0)


def with_experts():
    model = Tiny()
    model.model = mixture("mixtral", hidden_size=128, intermediate_size=256, output_router_logits=False)
    model.model.register_forward_hook(lambda module, inputs, outputs: outputs.logits)
    return model


def predicted(options, sharding=None, build=dense):
    tracer = Tracer(Workload(build(), [], tokens(2, 128), 1, CPU, sharding=sharding), options)
    timeline = tracer.whole(options, [])
    return sum(
        sum(item.net) for item in timeline[: timeline.index(Mark("forward_end", ROOT))] if isinstance(item, Work)
    )


def measured(options, sharded=False, build=dense):
    """What a forward leaves for its backward."""
    model, batch, outputs = build(), tokens(2, 128), []
    applied = transform(model, options)
    if sharded:
        shard(model.model, applied.blocks, init_device_mesh("cpu", (2,), mesh_dim_names=("data_parallel_shard",)))
    applied.forward_backward(lambda: model.loss(model(batch), batch))

    def forward():
        with applied.autocast("cpu", None, training=True):
            outputs.append(model(batch))
        gc.collect()

    return levels(forward)[-1]


@pytest.mark.parametrize(
    "checkpoint",
    [{"targets": "none"}, {"targets": {"ffn": "all"}}, {"targets": "first-2", "keep": "attention"}],
    ids=str,
)
@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_what_a_forward_keeps(recipe, fuse, checkpoint):
    options = options_for(recipe, fuse, **checkpoint)
    assert predicted(options) == pytest.approx(measured(options), rel=0.02)


@pytest.mark.skipif(not GROUPS_WITH_CURRENT_SCALES, reason="this TE runs experts without FP8")
def test_what_experts_keep():
    options = options_for("tensorwise", False, targets="none")
    assert predicted(options, build=with_experts) == pytest.approx(measured(options, build=with_experts), rel=0.03)


def test_under_fsdp2_recent_releases_keep_no_fp8_weight():
    options = options_for("delayed", targets="none")
    expected = predicted(options, FSDPSetup(1, 2, True, torch.float32, torch.float32, holds_gradients=False))
    assert (expected < 0.9 * predicted(options)) == (Version(os.environ["TE_VERSION"]) >= Version("2.19"))
    root = 4 * (48 + 2) * 128  # Its weights stay gathered.
    assert run_ranks(2, measured, options, True) == pytest.approx([expected + root] * 2, rel=0.02)
