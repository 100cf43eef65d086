"""MPT-125M beside llm-foundry and a bare PyTorch loop, through the real train scripts, taking turns step by step.

    python benchmarks/peers.py checkpointed    every block checkpointed on all sides
    python benchmarks/peers.py budget          fp8_ckpt may use the memory that llm-foundry peaked at

COMPOSER_EXT_FOUNDRY_PYTHON names the python of an environment with llm-foundry. No side uses FP8. Linux only.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy
import torch
from composer_ext.core.cpu_matmul import onednn_is_faster, onednn_matmul
from streaming import MDSWriter
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from turns import LOG_EVERY_STEP, Run, our_command, print_table, spread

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


def matmul_rate(multiply: Callable[..., torch.Tensor], tokens: int) -> float:
    """FLOP/s on the model's largest matmul within a block: the median of 15 tries."""
    kind = {"device": "cuda", "dtype": torch.bfloat16} if ON_GPU else {}
    x, weight = torch.randn(tokens, WIDTH, **kind), torch.randn(4 * WIDTH, WIDTH, **kind)
    seconds = timeit.repeat(lambda: [multiply(x, weight.T) for _ in range(5)][-1][0, 0].item(), number=1, repeat=15)
    return 5 * 2 * tokens * weight.numel() / statistics.median(seconds)


def measure(
    options: argparse.Namespace, folder: Path
) -> tuple[dict[str, list[float]], dict[str, int], dict[str, float]]:
    """Each side's step times and peak memory, and each matmul library's rate."""
    libraries = {"torch.mm": torch.mm} | ({"oneDNN": onednn_matmul} if onednn_is_faster() and not ON_GPU else {})
    shape = (UNTIMED + options.steps, options.batch, options.length)
    data = [f"variables.data_local={folder / 'data'}", "train_loader.dataset.shuffle=false"]
    ours = partial(our_command, *shape, f"model.n_layers={options.layers}", *data)
    bare = [sys.executable, str(HERE / "bare_loop.py"), *map(str, (*shape, options.layers))]
    runs, memory = {}, {}
    with ExitStack() as stack:

        def start(name: str, command: list[str]) -> None:
            print(f"Warming up: {name}", file=sys.stderr)
            free = torch.cuda.mem_get_info()[0] if ON_GPU else 0
            runs[name] = stack.enter_context(Run(command))
            for _ in range(WARM_UP):
                runs[name].until()
            memory[name] = free - torch.cuda.mem_get_info()[0] if ON_GPU else runs[name].peak_rss()

        start("llm-foundry, checkpointed", foundry_command(options, folder / "foundry"))
        if options.case == "checkpointed":
            compiled = foundry_command(options, folder / "compiled", "compile_config={}")
            start("llm-foundry with compile_config, checkpointed", compiled)
            start("bare loop, checkpointed", [*bare, "--checkpoint"])
            start("fp8_ckpt, checkpointed", ours())
        else:
            budget = f"{memory['llm-foundry, checkpointed'] >> 20}MiB"
            start("bare loop, no checkpointing", bare)
            start(f"fp8_ckpt, budget {budget}", ours(f"algorithms.fp8_ckpt.budget={budget}"))
        seconds, rates = {name: [] for name in runs}, {name: [] for name in libraries}
        for _ in range(options.steps):
            for name, run in runs.items():
                seconds[name].append(run.until())
            for name, multiply in libraries.items():  # In each turn, so that the ceiling meets the steps' noise.
                rates[name].append(matmul_rate(multiply, options.batch * options.length))
        memory = memory if ON_GPU else {name: run.peak_rss() for name, run in runs.items()}
    return seconds, memory, {name: statistics.median(tries) for name, tries in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["checkpointed", "budget"])
    parser.add_argument("--steps", type=int, default=25 if ON_GPU else 5, help="timed steps for each side")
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
        seconds, memory, rates = measure(options, Path(folder))

    tokens = options.batch * options.length
    flops = 6 * tokens * WIDTH * (VOCABULARY + options.layers * (12 * WIDTH + 2 * options.length))
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    base = next(iter(medians))
    print_table(
        [
            *("", "s a step: median (range)", "tokens/s", "× llm-foundry"),
            *("GPU memory, MiB" if ON_GPU else "peak RSS, MiB", "× llm-foundry"),
            *(f"of {name}'s {rate / 1e9:,.0f} GFLOP/s" for name, rate in rates.items()),
        ],
        [
            [
                *(name, spread(seconds[name]), f"{tokens / median:,.0f}", f"{medians[base] / median:.2f}"),
                *(memory[name] >> 20, f"{memory[name] / memory[base]:.2f}"),
                *(f"{flops / median / rate:.0%}" for rate in rates.values()),
            ]
            for name, median in medians.items()
        ],
    )
    device = torch.cuda.get_device_name() + ", bf16" if ON_GPU else f"{torch.get_num_threads()} CPU threads, fp32"
    print(f"\n{options.layers} blocks, {options.batch} × {options.length} tokens a step, {device}.")


if __name__ == "__main__":
    main()
