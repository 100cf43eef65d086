"""Peak memory of a forward and backward, beyond the weights and gradients, for each way of checkpointing.

python -m benchmarks.checkpoint_memory
"""

import torch

from composer_ext.core.options import Options
from composer_ext.core.transform import transform
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models.build import build_model
from tests.memory import peak_bytes

WAYS = {
    "`targets: none`": {"targets": "none"},
    "`keep: matmuls`": {"keep": "matmuls"},
    "`keep: attention`": {"keep": "attention"},
    "everything recomputed": {},
}
SIZES = {"d_model": 128, "n_heads": 4, "n_layers": 12, "vocab_size": 256, "max_seq_len": 256}


def peak(checkpoint: dict[str, str], compile: bool) -> int:
    model = build_model(MPTConfig(name="mpt_causal_lm", **SIZES), meta=False)
    applied = transform(model, Options(fp8={"backend": "none"}, checkpoint=checkpoint, compile=compile))
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(256, (4, 256)))

    def step() -> None:
        applied.forward_backward(lambda: model.loss(model(batch), batch))

    step()
    return peak_bytes(step)


def main() -> None:
    print("| | Eager, MiB | Compiled, MiB |\n|---|---|---|")
    for name, checkpoint in WAYS.items():
        print(f"| {name} | {peak(checkpoint, False) / 2**20:.1f} | {peak(checkpoint, True) / 2**20:.1f} |", flush=True)


if __name__ == "__main__":
    main()
