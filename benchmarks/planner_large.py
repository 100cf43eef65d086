"""Time `plan` and `check` on large models, as commands: python -m benchmarks.planner_large [GLOB ...]

It needs no GPU and no network. The models are configs with the published sizes.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from tests.published_models import overrides_for

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
NO_BUDGET = "algorithms.fp8_ckpt.budget=null"


def cases(folder: Path) -> dict[str, list[str]]:
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    model = (
        f"model={{name: hf_causal_lm, pretrained: false, init_device: meta, pretrained_model_name_or_path: {folder}}}"
    )

    def llama(length: int, ranks: int = 64) -> list[str]:
        sizes = [f"max_seq_len={length}", "global_train_batch_size=256", "device_train_microbatch_size=1"]
        return ["mpt-7b", "model=null", model, *sizes, "--world-size", str(ranks)]

    qwen = ["qwen3-30b-a3b", *overrides_for("qwen3-30b-a3b", folder / "qwen"), "--world-size", "16"]
    return {
        "plan, Llama 70B at 8,192": ["plan", *llama(8192)],
        "plan, Llama 70B at 32,768": ["plan", *llama(32768)],
        "plan, Llama 70B at 131,072": ["plan", *llama(131072)],
        "plan, Qwen3-30B-A3B": ["plan", *qwen],
        "check, mpt-3b": ["check", "mpt-3b", "--world-size", "8"],
        "check, Llama 70B at 8,192": ["check", *llama(8192)],
        "check, Llama 70B at 8,192 with no budget": ["check", *llama(8192), NO_BUDGET],
        "check, Llama 70B at 131,072": ["check", *llama(131072)],
        "check, Llama 70B on 8 GPUs": ["check", *llama(8192, ranks=8)],
        "check, Qwen3-30B-A3B": ["check", *qwen],
    }


def outcome(result: dict) -> str:
    if "findings" in result:
        return " ".join(f"{it['message']} {it['fix']}" for it in result["findings"] if "emory" in str(it))
    settings = {key: result[key] for key in ("fp8_ckpt", "fsdp_config", "cp_config") if key in result}
    return f"{result['peak_bytes'] / 2**30:.1f} GiB, {result['estimated_step_seconds']:.1f} s a step, `{settings}`"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="globs on the names of cases")
    only = parser.parse_args().only
    print("| On H100s | Seconds | CPU seconds | Outcome |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in cases(Path(folder)).items():
            if any(fnmatch(name, glob) for glob in only):
                command = [sys.executable, "-m", "composer_ext.cli.main", *arguments, "--gpu", "h100", "--json"]
                started, used = time.perf_counter(), cpu_seconds()
                ran = subprocess.run(command, capture_output=True, text=True)
                found = outcome(json.loads(ran.stdout)) if ran.stdout else " ".join(ran.stderr.split())
                print(
                    f"| {name} | {time.perf_counter() - started:.1f} | {cpu_seconds() - used:.1f} | {found} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
