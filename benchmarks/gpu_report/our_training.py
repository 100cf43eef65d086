"""Time a YAML's steps through the train script's own Trainer, and profile one. A child of scripts/gpu_report.py."""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.loggers import LoggerDestination
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_report.timed_run import figures, now, report
from composer_ext.cli.comparison.variants import trial_settings
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config, read_yaml

# The first step compiles, and the second is the first to run beside the optimizer's state.
WARM_UP, TIMED = 2, 3
# The first pattern that a kernel's name matches gives its kind. Attention's kernels have matmuls' words in theirs.
KINDS = {
    "attention": r"sdpa|flash|fmha|fprop.*attn|attention|compute_dot_do_o|convert_dq|cudnn::fusion",
    "matmuls": r"nvjet|gemm|cutlass|cublas|splitK|aten::(add|b)?mm$",
    "the optimizer and clipping": r"multi_tensor_apply|adam|foreach|lpnorm",
    "norms": r"ln_fwd|ln_bwd|rmsnorm|layer_?norm|GammaBeta",
    "activations, with any cast they make": r"gelu|silu|gated",
    "FP8 casts, amaxes and transposes": r"amax|cast_|quantize|transpose|swizzle|transformer_engine",
    "sums": r"reduce_kernel|aten::sum",
    "copies and fills": r"memcpy|memset|copy|fill",
    "other elementwise kernels": r"elementwise",
    "the rest": r"",
}


def kind_of(kernel: str) -> str:
    # Inductor names a kernel after the operations in it, attention's among them.
    if kernel.startswith("triton_"):
        return "compiled"
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel, re.IGNORECASE))


class Metrics(LoggerDestination):
    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self.latest |= metrics


class Timer(Callback):
    def __init__(self, results: Path, profiled: bool) -> None:
        self.results, self.ends, self.metrics = results, [], Metrics()
        self.on_gpu = torch.cuda.is_available()
        activity = ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU
        self.profiler = profile(activities=[activity]) if profiled else None

    def batch_end(self, state: State, logger: Logger) -> None:
        self.ends.append(now())
        steps = len(self.ends)
        if steps == WARM_UP + TIMED:
            found = figures(self.ends[WARM_UP - 1 :], int(state.timestamp.token) / steps)
            peaks = {key: self.metrics.latest.get(f"fp8_ckpt/{key}_peak_bytes") for key in ("predicted", "measured")}
            loss = state.total_loss_dict["loss/train/total"]
            report(self.results, microbatch=state.device_train_microbatch_size, loss=loss, **found, **peaks)
            if self.profiler is None:
                state.stop_training()
            else:
                self.profiler.start()
                self.ends[-1] = now()
        elif steps > WARM_UP + TIMED:
            self.profiler.stop()
            report(self.results, profile=self._kernels(), seconds=self.ends[-1] - self.ends[-2])
            state.stop_training()

    def _kernels(self) -> list[tuple[str, str, int, float]]:
        """Each kernel's kind, name, launches and seconds, the longest first."""
        seconds, launches = Counter(), Counter()
        for event in self.profiler.events():
            if event.device_type == (DeviceType.CUDA if self.on_gpu else DeviceType.CPU):
                if event.is_user_annotation:  # A range around kernels, which would count them twice.
                    continue
                seconds[event.name] += (event.device_time_total if self.on_gpu else event.self_cpu_time_total) / 1e6
                launches[event.name] += 1
        return [(kind_of(name), name, launches[name], spent) for name, spent in seconds.most_common()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("yaml")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    settings, _ = trial_settings(read_yaml(arguments.yaml, arguments.overrides), world_size=1, keep_batch=True)
    config, timer = parse_config(settings), Timer(arguments.results, arguments.profile)
    try:
        trainer = build_trainer(config, callbacks=[timer])
        trainer.logger.destinations += (timer.metrics,)
        trainer.fit()
        trainer.close()
    except torch.OutOfMemoryError:
        report(arguments.results, microbatch=config.device_train_microbatch_size, status="out of memory")


if __name__ == "__main__":
    main()
