"""Run `llmfoundry train` on each job in a folder, in llm-foundry's own environment: `launch_train FOLDER [TE_VERSION]`.

llm-foundry is imported once, and each rank of each job is a fork. A job is NAME.yaml; its rank 0 writes NAME.pt.
"""

import atexit
import gc
import os
import re
import socket
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.te_harness import CALLS

if len(sys.argv) > 2:
    from tests.te_harness.install import install

    install(sys.argv[2])

import torch
import torchao.float8  # noqa: F401  Once, instead of in every fork.
import yaml
from composer import Callback
from llmfoundry import registry
from llmfoundry.cli.cli import app
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

SEEN = {}


class Witness(Callback):
    """Records what happened, from outside composer-ext."""

    def fit_start(self, state, logger):
        SEEN["start"], self.runs = weights(state.model), Counter()
        for name, module in state.model.named_modules():
            if name.endswith("norm_1") and not SEEN["job"].get("compiled"):
                module.register_forward_pre_hook(lambda module, _: self.runs.update([module]))
        self.profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True).__enter__()

    def fit_end(self, state, logger):
        self.profiler.__exit__(None, None, None)
        events = self.profiler.profiler.kineto_results.events()
        (optimizer,) = state.optimizers
        SEEN.update(
            weights=weights(state.model),
            block_runs=[count / int(state.timestamp.batch) for count in self.runs.values()],
            fp8_ops=sum(any("Float8" in dtype for dtype in event.dtypes()) for event in events),
            fp8_gemms=CALLS["fp8_gemm"],
            graphs=torch._dynamo.utils.counters["stats"]["unique_graphs"],
            whole_model_compiled=hasattr(state.model, "_orig_mod"),
            units=sum(isinstance(module, FullyShardedDataParallel | FSDPModule) for module in state.model.modules()),
            second_moments={
                tuple(held["exp_avg_sq"].shape) for held in optimizer.state.values() if "exp_avg_sq" in held
            },
            logged=[key for destination in logger.destinations for key in getattr(destination, "data", ())],
            callbacks=[type(callback).__name__ for callback in state.callbacks],
            modules=sorted(name for name in sys.modules if name.startswith("composer_ext.")),
            histories={
                len(meta["scaling_fwd"].amax_history)
                for module in state.model.modules()
                if "scaling_fwd" in (meta := vars(module).get("fp8_meta", {}))
                and hasattr(meta["scaling_fwd"], "amax_history")
            },
        )


def weights(model):
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        named = {re.sub(r"_\w+_wrapped_module\.", "", name): p for name, p in model.named_parameters()}
        return {name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for name, p in named.items()}


def pretend_the_cpu_is_fsdp1s_gpu():
    torch.cuda.current_device = lambda: torch.device("cpu")
    to_empty = torch.nn.Module.to_empty
    torch.nn.Module.to_empty = lambda module, device, recurse=True: to_empty(module, device="cpu", recurse=recurse)


def run_rank(path, job, rank, port):
    ranks = str(job.get("ranks", 1))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ["FSDP_VERSION"] = str(job.get("fsdp", 1))
    if job.get("fsdp") == 1:
        pretend_the_cpu_is_fsdp1s_gpu()
    SEEN["job"] = job
    with warnings.catch_warnings(record=True) as caught:
        try:
            app(["train", str(path)], standalone_mode=False)
        except Exception:
            SEEN["error"] = traceback.format_exc()
    if rank == 0:
        torch.save(SEEN | {"warnings": [str(warning.message) for warning in caught]}, path.with_suffix(".pt"))
    atexit._run_exitfuncs()  # The loader frees its shared memory there. A whole shutdown would take seconds.
    os._exit(0)


def main():
    registry.callbacks.register("witness", func=Witness)
    gc.freeze()  # Or the script's own collection would copy the whole heap into each fork.
    for path in sorted(Path(sys.argv[1]).glob("*.yaml")):
        job = yaml.safe_load(path.read_text())["variables"]
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        children = [os.fork() or run_rank(path, job, rank, port) for rank in range(job.get("ranks", 1))]
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    main()
