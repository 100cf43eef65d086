"""Small YAMLs, and real runs of them under a budget, measured from the allocator's own events."""

import contextlib
import io
import json
import math
import tempfile
import warnings
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

from composer_ext.core.options import Options
from composer_ext.planner.hardware import CPU
from composer_ext.planner.planner import Planner
from composer_ext.planner.workload import Workload
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import load_config
from composer_ext.train.plan_request import PlanRequest, prepare
from tests.tiny import tokens

SMALL = [
    "model.d_model=64",
    "model.n_layers=4",
    "model.n_heads=2",
    "max_seq_len=64",
    "global_train_batch_size=8",
    "device_train_microbatch_size=4",
    "eval_loader=null",
    "progress_bar=false",
    "log_to_console=false",
    "max_duration=3ba",
    "algorithms.fp8_ckpt=null",
    "algorithms.fp8_ckpt={fp8: {backend: none}, check: false}",
]
FSDP = "fsdp_config.sharding_strategy=FULL_SHARD"
EVERY_MICROBATCH = "fsdp_config.reduce_every_microbatch=true"
EMULATED = "algorithms.fp8_ckpt.fp8.backend=emulated"
COMPILED = "algorithms.fp8_ckpt.compile={backend: aot_eager_decomp_partition}"


def small(*overrides):
    return load_config("quickstart", [*SMALL, *overrides])


def planner_for(*overrides, **request):
    return prepare(small(*overrides), PlanRequest(**{"gpu": "cpu", "budget": "1GiB", **request}))[0]


def tiny_planner(model, optimizer=None, hardware=CPU, sharding=None, microbatches=1, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters())
    ranks = sharding.shards if sharding else 1
    job = Workload(model, [optimizer], tokens(4, 64), microbatches, hardware, ranks, sharding)
    return Planner(job, Options(fp8={"backend": "none"}, **options))


def budget_at(planner, position):
    """From 0, the least that fits, to 1, what no checkpointing needs."""
    least, most = 1.002 * planner.least(), planner.without_a_plan("none").peak
    return planner.job.hardware.with_reserve(int(least + position * max(most - least, 0)))


def llama(folder):
    """Overrides for a small Llama with an untied head and shared keys and values."""
    from transformers import LlamaConfig

    sizes = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    LlamaConfig(vocab_size=512, hidden_size=64, intermediate_size=176, **sizes).save_pretrained(folder)
    return from_folder(folder)


def with_models(overrides, folder):
    """LLAMA stands for that model, MIXTURE:family for one of tests/mixtures.py, and PACKED for fine-tuning data."""

    def expanded(override):
        if override == "PACKED":
            return packed_examples(folder)
        if not override.startswith("MIXTURE:"):
            return llama(folder) if override == "LLAMA" else [override]
        from tests.mixtures import config_of

        sizes = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 3, "max_position_embeddings": 256}
        config_of(override.partition(":")[2], experts=8, **sizes).save_pretrained(folder)
        return from_folder(folder)

    return [item for override in overrides for item in expanded(override)]


def packed_examples(folder):
    file = Path(folder, "examples.jsonl")
    file.write_text("".join(json.dumps({"prompt": "ab" * (1 + n % 9), "response": f"c{n}"}) + "\n" for n in range(200)))
    return ["train_loader=null", f"train_loader={{name: finetuning, dataset: {{local: {file}, packing_ratio: auto}}}}"]


def from_folder(folder):
    return ["model=null", f"model={{name: hf_causal_lm, pretrained: false, pretrained_model_name_or_path: {folder}}}"]


class Measured(NamedTuple):
    budget: int
    predicted: int
    peak: int
    settings: dict
    reduces_early: bool

    @property
    def error(self):
        return self.predicted / self.peak - 1


def measure(position, overrides):
    """Train with `budget` at that position, on the ranks that there are."""
    world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    quiet = contextlib.redirect_stderr(io.StringIO())
    with quiet, warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        overrides = with_models(overrides, folder)
        budget = budget_at(planner_for(*overrides, world_size=world_size), position)
        trainer = build_trainer(small(*overrides, f"algorithms.fp8_ckpt.budget={budget}B"))
        peak = measure_trainer(trainer)
        plan = json.loads(trainer.state.algorithms[-1].budget.stored_plan())
        trainer.close()
    return Measured(budget, plan["peak_bytes"], peak, plan["settings"], plan["reduces_early"])


def measure_each(cases):
    return [measure(*case) for case in cases]


def measure_trainer(trainer):
    """The most that tensors take in the second step. The first may compile, and makes the optimizer's state."""
    state = trainer.state
    trainer.fit(duration="1ba")
    state.model.zero_grad()
    state.outputs = None
    moments = [value for entry in state.optimizers[0].state.values() for value in entry.values()]
    tensors = [item for item in (*state.model.parameters(), *state.model.buffers(), *moments) if torch.is_tensor(item)]
    resident = sum(_local_bytes(tensor) for tensor in tensors)
    return resident + max(levels(lambda: trainer.fit(duration="1ba")))


def levels(function):
    """The bytes that `function()` holds after each allocation and release.

    The profiler misses it when gloo's thread is the last to let go of a buffer. That happens only to one that FSDP
    or an all-to-all drops just as its collective ends, so it counts as freed then.

    Each checkpoint's copy of the random generator's state is left out. It is 5 kB, and never on a GPU.
    """
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    allocations, collective_ends, generator_state = [], [], torch.get_rng_state().nbytes

    def visit(event, in_fsdp):
        if event.name == "[memory]" and abs(event.extra_fields.alloc_size) != generator_state:
            allocations.append((event.start_time_ns, event.extra_fields.alloc_size, event.extra_fields.ptr, in_fsdp))
        elif event.name.startswith("c10d::"):
            collective_ends.append((event.end_time_ns, "alltoall" in event.name))
        for child in event.children:
            visit(child, in_fsdp or event.name.startswith("FSDP::"))

    for root in profiler.profiler.kineto_results.experimental_event_tree():
        visit(root, False)
    changes, alive, lost = [], {}, []
    for time, size, address, in_fsdp in sorted(allocations):
        earlier = alive.pop(address, None)
        if size > 0:
            alive[address] = time, size, in_fsdp
            lost += filter(None, [earlier])
        if size > 0 or earlier:
            changes.append((time, size))
    for time, size, in_fsdp in [*lost, *alive.values()]:
        end, is_exchange = min((it for it in collective_ends if it[0] > time), default=(math.inf, False))
        if in_fsdp or is_exchange:
            changes.append((end, -size))
    return list(accumulate(size for _, size in sorted(changes)))


def _local_bytes(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.untyped_storage().nbytes() if type(local) in (torch.Tensor, torch.nn.Parameter) else local.nbytes
