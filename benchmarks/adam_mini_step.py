"""Time of one optimizer step: AdamMini against the authors' package and torch's AdamW.

The model is a Llama, since the package places only Llama's parameters correctly. The optimizers take turns, so that
a change in the machine's load falls on all of them.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from adam_mini import Adam_mini
from transformers import LlamaConfig, LlamaForCausalLM

from composer_ext import AdamMini

SIZES = {  # Width, heads, layers, the MLP's width, vocabulary.
    "9M": (256, 4, 6, 704, 8192),
    "134M": (768, 12, 12, 2048, 32000),
}


def measure(size: str, steps: int, device: torch.device, clock: Callable[[], float]) -> None:
    width, heads, layers, mlp, vocabulary = SIZES[size]
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocabulary, width, mlp, layers, heads))
    model.to_empty(device=device)
    for parameter in model.parameters():
        parameter.detach().uniform_(-0.02, 0.02)
        parameter.grad = torch.empty_like(parameter).uniform_(-1e-3, 1e-3)
    common = {"betas": (0.9, 0.95), "weight_decay": 0.1}
    optimizers = {
        "AdamMini": AdamMini(model, **common),
        "adam-mini 1.1.1": Adam_mini(model.named_parameters(), dim=width, n_heads=heads, verbose=False, **common),
        "AdamW, foreach": torch.optim.AdamW(model.parameters(), foreach=True, **common),
        "AdamW, fused": torch.optim.AdamW(model.parameters(), fused=True, **common),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(steps + 1):
        for name, optimizer in optimizers.items():
            start = clock()
            optimizer.step()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(clock() - start)
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    for name, optimizer in optimizers.items():
        state = sum(v.nbytes for held in optimizer.state.values() for v in held.values() if torch.is_tensor(v))
        ratio = medians[name] / medians["AdamMini"]
        print(f"| {size} | {name} | {medians[name] * 1e3:.1f} | {ratio:.2f} | {state / 2**20:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="count process CPU time, for a busy machine")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{where}, torch {torch.__version__}, fp32, median of {arguments.steps} steps\n")
    print("| Parameters | Optimizer | ms a step | Time, AdamMini = 1 | State, MiB |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        measure(size, arguments.steps, device, time.process_time if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
