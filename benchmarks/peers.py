"""MPT-125M beside llm-foundry, through both train scripts, with every block checkpointed, taking turns step by step.

COMPOSER_EXT_FOUNDRY_PYTHON names the python of an environment with llm-foundry. No side uses FP8. Linux only.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy
import torch
from streaming import MDSWriter
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from benchmarks.turns import LOG_EVERY_STEP, Run, our_command, print_table, spread

HERE = Path(__file__).resolve().parent
WIDTH, VOCABULARY = 768, 50368
# The first step compiles, and the second is the first to hold gradients and optimizer state together.
WARM_UP = 2
# With a step still to go, no process can end before its peak has been read.
UNTIMED = WARM_UP + 1
ON_GPU = torch.cuda.is_available()


def write_data(folder: Path, samples: int, length: int) -> None:
    with MDSWriter(out=str(folder / "data/train"), columns={"tokens": "ndarray:int32"}) as writer:
        for row in numpy.random.default_rng(0).integers(1, VOCABULARY, (samples, length), dtype=numpy.int32):
            writer.write({"tokens": row})
    # The samples are tokens already, but llm-foundry wants a tokenizer.
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "tokenizer")


def foundry_command(options: argparse.Namespace, folder: Path, *overrides: str) -> list[str]:
    sizes = {"d_model": WIDTH, "n_heads": 12, "n_layers": options.layers, "vocab_size": VOCABULARY}
    dataset = {"local": str(folder / "data"), "split": "train", "max_seq_len": options.length}
    config = {
        "seed": 17,
        "max_seq_len": options.length,
        "model": {
            "name": "mpt_causal_lm",
            **sizes,
            "max_seq_len": options.length,
            "attn_config": {"attn_impl": "flash" if ON_GPU else "torch"},
            "loss_fn": "fused_crossentropy" if ON_GPU else "torch_crossentropy",
        },
        "tokenizer": {"name": str(folder / "tokenizer")},
        "train_loader": {"name": "text", "dataset": dataset, "drop_last": True, "num_workers": 0}
        | {"persistent_workers": False, "prefetch_factor": None, "pin_memory": ON_GPU},
        "optimizer": {"name": "decoupled_adamw", "lr": 6e-4, "betas": [0.9, 0.95], "weight_decay": 0.0},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "0ba", "alpha_f": 0.1},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "code_paths": [str(HERE / "foundry_checkpointing.py")],
        "callbacks": {"checkpoint_blocks": {}},
        "max_duration": f"{UNTIMED + options.steps}ba",
        "global_train_batch_size": options.batch,
        "device_train_microbatch_size": options.batch,
        "device_eval_batch_size": options.batch,
        "precision": "amp_bf16" if ON_GPU else "fp32",
    }
    (folder / "foundry.yaml").write_text(json.dumps(config))
    script = Path(options.foundry_python).with_name("llmfoundry")
    return [str(script), "train", str(folder / "foundry.yaml"), *LOG_EVERY_STEP, *overrides]


def measure(options: argparse.Namespace, folder: Path) -> tuple[dict[str, list[float]], dict[str, int]]:
    """Each side's step times and peak memory."""
    data = [f"variables.data_local={folder / 'data'}", "train_loader.dataset.shuffle=false"]
    shape = (UNTIMED + options.steps, options.batch, options.length)
    commands = {
        "llm-foundry": foundry_command(options, folder / "foundry"),
        "llm-foundry with `compile_config`": foundry_command(options, folder / "compiled", "compile_config={}"),
        "`fp8_ckpt`, compiled": our_command(*shape, f"model.n_layers={options.layers}", *data),
    }
    runs, memory = {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            print(f"Warming up: {name}", file=sys.stderr)
            free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
            runs[name] = stack.enter_context(Run(command))
            for _ in range(WARM_UP):
                runs[name].until()
            if ON_GPU:
                memory[name] = free - torch.cuda.mem_get_info()[0]
        seconds = {name: [] for name in runs}
        for _ in range(options.steps):
            for name, run in runs.items():
                seconds[name].append(run.until())
        return seconds, memory or {name: run.peak_rss() for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=25 if ON_GPU else 7, help="timed steps for each side")
    parser.add_argument("--batch", type=int, default=16 if ON_GPU else 2)
    parser.add_argument("--length", type=int, default=2048 if ON_GPU else 512)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    options.foundry_python = os.environ.get("COMPOSER_EXT_FOUNDRY_PYTHON") or parser.error(
        "set COMPOSER_EXT_FOUNDRY_PYTHON to the python of an environment with llm-foundry"
    )
    with tempfile.TemporaryDirectory() as folder:
        for copy in ("", "foundry", "compiled"):  # A streaming dataset claims its folder for one process.
            write_data(Path(folder, copy), (UNTIMED + options.steps + 1) * options.batch, options.length)
        seconds, memory = measure(options, Path(folder))

    tokens = options.batch * options.length
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    base = next(iter(medians))
    print_table(
        [
            *("", "s a step: median (range)", "tokens/s", "× llm-foundry"),
            *("GPU memory, MiB" if ON_GPU else "peak RSS, MiB", "× llm-foundry"),
        ],
        [
            [
                *(name, spread(seconds[name]), f"{tokens / median:,.0f}", f"{medians[base] / median:.2f}"),
                *(memory[name] >> 20, f"{memory[name] / memory[base]:.2f}"),
            ]
            for name, median in medians.items()
        ],
    )
    device = torch.cuda.get_device_name() + ", bf16" if ON_GPU else f"{torch.get_num_threads()} CPU threads, fp32"
    print(f"\n{options.layers} blocks, {options.batch} × {options.length} tokens a step, {device}.")


if __name__ == "__main__":
    main()
