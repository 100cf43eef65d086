"""Predicted against measured peak, in real training runs under a budget: python -m benchmarks.planner_peaks

The peak is that of all tensors, from the CPU allocator's own events. It does not depend on the clock.
"""

import argparse
import json
from fnmatch import fnmatch

import torch

from composer_ext.core.sizes import format_size
from tests.mixtures import AVAILABLE
from tests.planner.runs import COMPILED, EMULATED, EVERY_MICROBATCH, FSDP, measure
from tests.ranks import run_ranks

OPTION = "algorithms.fp8_ckpt."
WIDE = ["model.d_model=256", "model.n_layers=3", "max_seq_len=32", "device_train_microbatch_size=2"]
LONG = ["max_seq_len=256", "model.n_layers=6", "global_train_batch_size=4", "device_train_microbatch_size=2"]
ONE = "device_train_microbatch_size=8"
TWO = "device_train_microbatch_size=2"
LORA = "model.peft_config={peft_type: LORA, r: 8, target_modules: all-linear}"


def optimizer(name: str, keys: str = "") -> list[str]:
    return ["optimizer=null", f"optimizer={{name: {name}, lr: 1.0e-4{keys}}}"]


# Name: ranks, the budget's place between the least that fits (0) and no checkpointing (1), overrides.
CASES = {
    "least": (1, 0, []),
    "midway": (1, 0.5, []),
    "roomy": (1, 1, []),
    "one microbatch": (1, 0.3, [ONE]),
    "long": (1, 0.5, LONG),
    "wide": (1, 0.5, WIDE),
    "large vocabulary": (1, 0.5, ["model.vocab_size=8192"]),
    "plain loss, untied": (
        1,
        0.5,
        ["model.vocab_size=1024", "model.loss_fn=torch_crossentropy", "model.tie_word_embeddings=false"],
    ),
    "dropout": (1, 0.5, ["model.resid_pdrop=0.1", "model.attn_config.attn_pdrop=0.1"]),
    "SGD": (1, 0.5, optimizer("decoupled_sgdw", ", momentum: 0.9")),
    "Lion, wide": (1, 0.2, [*WIDE, *optimizer("decoupled_lionw")]),
    "Adam-mini, wide": (1, 0.7, [*WIDE, *optimizer("adam_mini")]),
    "reentrant": (1, 0.4, [f"{OPTION}checkpoint.reentrant=true"]),
    "keep given": (1, 0.5, [f"{OPTION}checkpoint.keep=attention"]),
    "emulated FP8": (1, 0.5, [EMULATED]),
    "emulated FP8, least": (1, 0, [EMULATED]),
    "emulated FP8, rowwise": (1, 0.7, [EMULATED, f"{OPTION}fp8.recipe=rowwise"]),
    "emulated FP8 from step 2": (1, 0.5, [EMULATED, f"{OPTION}fp8.start=1ba"]),
    "Llama": (1, 0.5, ["LLAMA"]),
    "Llama, emulated FP8": (1, 0.3, ["LLAMA", EMULATED]),
    "Llama, LoRA": (1, 0.5, ["LLAMA", LORA]),
    "Llama, packed fine-tuning": (1, 0.5, ["LLAMA", "PACKED"]),
    "adamw": (1, 0.5, [*WIDE, *optimizer("adamw")]),
    **{f"mixture, {family}": (1, 0.5, [f"MIXTURE:{family}"]) for family in AVAILABLE},
    "mixture, emulated FP8": (1, 0.3, ["MIXTURE:qwen3_moe", EMULATED]),
    "compiled": (1, 0.5, [COMPILED]),
    "compiled, inductor": (1, 0.5, [f"{OPTION}compile=true"]),
    "DDP": (2, 0.5, [TWO]),
    "FSDP, least": (2, 0, [FSDP, TWO]),
    "FSDP": (2, 0.5, [FSDP, TWO]),
    "FSDP, roomy": (2, 1.2, [FSDP, TWO]),
    "FSDP, one microbatch": (2, 0.5, [FSDP]),
    "FSDP, four microbatches": (2, 0.5, [FSDP, "device_train_microbatch_size=1"]),
    "FSDP, wide": (2, 0.5, [FSDP, *WIDE]),
    "FSDP, wide, least": (2, 0, [FSDP, EVERY_MICROBATCH, *WIDE]),
    "FSDP, wide, Adam-mini": (2, 0.5, [FSDP, EVERY_MICROBATCH, *WIDE, *optimizer("adam_mini")]),
    "FSDP, large vocabulary": (2, 0.5, [FSDP, TWO, "model.vocab_size=4095"]),
    "FSDP, emulated FP8": (2, 0.5, [FSDP, TWO, EMULATED]),
    "FSDP, FP8 all-gather": (2, 0.5, [FSDP, *WIDE, EMULATED, f"{OPTION}fp8.all_gather=true"]),
    "FSDP, units given": (2, 0.3, [FSDP, TWO, f"{OPTION}fsdp_units=[attn,ffn]"]),
    "FSDP, Llama": (2, 0.5, [FSDP, TWO, "LLAMA"]),
    "FSDP, Llama, LoRA": (2, 0.5, [FSDP, TWO, "LLAMA", LORA]),
    "FSDP, mixture": (2, 0.5, [FSDP, TWO, "MIXTURE:mixtral"]),
    "FSDP, split sequences": (2, 0.5, [FSDP, TWO, "max_seq_len=256", "cp_config.context_parallel_degree=2"]),
    "SHARD_GRAD_OP": (2, 0.5, ["fsdp_config.sharding_strategy=SHARD_GRAD_OP", TWO]),
    "NO_SHARD": (2, 0.5, ["fsdp_config.sharding_strategy=NO_SHARD", TWO]),
}


if hasattr(torch.optim, "Muon"):
    CASES["FSDP, muon"] = (2, 0.5, [FSDP, *WIDE, *optimizer("muon")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="globs on the names of runs")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    print("| Run | Ranks | Budget | Predicted | Measured | Error | Plan |\n|---|---|---|---|---|---|---|")
    results = []
    for name, (ranks, *case) in CASES.items():
        if ranks in arguments.ranks and any(fnmatch(name, glob) for glob in arguments.only):
            runs = run_ranks(ranks, measure, *case) if ranks > 1 else [measure(*case)]
            assert all(run.settings == runs[0].settings for run in runs)
            results.append(run := max(runs, key=lambda run: run.peak))
            sizes = " | ".join(f"{size / 2**20:.2f} MiB" for size in run[:3])
            print(f"| {name} | {ranks} | {sizes} | {run.error:+.2%} | `{json.dumps(run.settings)}` |", flush=True)
    errors = sorted(abs(run.error) for run in results)
    print(f"\n{len(results)} runs; {sum(error <= 0.02 for error in errors)} within 2%;", end=" ")
    print(f"median error {errors[len(errors) // 2]:.2%}, worst {errors[-1]:.2%};", end=" ")
    over = [run.peak - run.budget for run in results if run.peak > run.budget]
    print(f"{len(over)} over budget" + (f", by up to {format_size(max(over))}." if over else "."))


if __name__ == "__main__":
    main()
