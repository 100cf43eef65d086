"""Where a step of MPT-125M goes, on the CPU with no checkpointing: python benchmarks/step_profile.py"""

import os
import re
from collections import Counter

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the train command does, before torch loads.

from composer import Callback, Logger, State
from torch.profiler import ProfilerActivity, profile
from turns import print_table

from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import load_config

KINDS = {
    "matmuls, with oneDNN's reordering": r"mkldnn|onednn|aten::(add)?mm",
    "attention": r"attention",
    "the optimizer and clipping": r"fused_adam|foreach|linalg_vector_norm",
    "compiled norms, GELU and sums": r"CompiledFunction|Compiled Region",
    "copies and transposes": r"copy_|clone|contiguous|fill_|zero_",
    "the rest, with the loss's softmax": r"",
}


class ThirdStep(Callback):
    profiler = profile(activities=[ProfilerActivity.CPU])

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch == 2:
            self.profiler.start()
        elif state.timestamp.batch == 3:
            self.profiler.stop()


def main() -> None:
    overrides = ["max_seq_len=512", "global_train_batch_size=2", "device_train_microbatch_size=2", "max_duration=3ba"]
    overrides += ["eval_loader=null", "fsdp_config=null", "algorithms.fp8_ckpt.fp8.backend=none"]
    overrides += ["algorithms.fp8_ckpt.compile=true", "algorithms.fp8_ckpt.checkpoint.targets=none"]
    build_trainer(load_config("mpt-125m", overrides), callbacks=[ThirdStep()]).fit()
    micros: Counter[str] = Counter()
    for event in ThirdStep.profiler.key_averages():
        micros[next(kind for kind, names in KINDS.items() if re.search(names, event.key))] += event.self_cpu_time_total
    rows = [[kind, f"{spent / 1000:.0f}", f"{spent / micros.total():.0%}"] for kind, spent in micros.most_common()]
    print_table(["", "ms", "Share"], rows)


if __name__ == "__main__":
    main()
