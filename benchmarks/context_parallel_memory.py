"""A rank's activation memory with sequences split between two ranks, over that with whole sequences.

    python -m benchmarks.context_parallel_memory

It is the peak of a forward and backward on a CPU, beyond the weights and gradients, from the allocator's own events.
The all-to-all keeps its buffers but becomes a copy: gloo frees them on a thread whose events the profiler misses.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from composer_ext.core.options import Options
from composer_ext.core.transform import transform
from composer_ext.parallel import sequence_split
from composer_ext.train.models.language_model import LanguageModel
from tests.memory import peak_bytes
from tests.train.models.small import mpt
from tests.train.models.small_hf import from_config

TARGET, LENGTH = 0.55, 2048
MPT = {"d_model": 128, "n_heads": 8, "n_layers": 4, "vocab_size": 256, "max_seq_len": LENGTH}
LLAMA = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 448}
LLAMA |= {"num_hidden_layers": 4, "vocab_size": 256, "max_position_embeddings": LENGTH}
CHECKPOINTS = {"none": {"targets": "none"}, "every block": {}}


def peaks(model: LanguageModel, checkpoint: dict[str, str]) -> list[int]:
    applied = transform(model.train(), Options(fp8={"backend": "none"}, checkpoint=checkpoint, compile=False))
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(LENGTH)[None] % 256)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    found = []
    for degree in (1, 2):
        model.split_sequences(degree, LENGTH)
        found.append(peak_bytes(lambda: applied.forward_backward(lambda: model(batch)["loss"])))
    return found


@patch.dict(sequence_split._GROUPS, {2: None})
@patch("torch.distributed.all_to_all_single", lambda received, sent, group: received.copy_(sent))
def main() -> int:
    ratios = []
    print("| Model | Checkpointed | Whole, MiB | Degree 2, MiB | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        models = {"MPT": lambda: mpt(**MPT), "Llama": lambda: from_config(Path(folder), "llama", LLAMA)}
        for name, way in product(models, CHECKPOINTS):
            whole, split = peaks(models[name](), CHECKPOINTS[way])
            ratios.append(split / whole)
            print(f"| {name} | {way} | {whole / 2**20:.1f} | {split / 2**20:.1f} | {ratios[-1]:.3f} |")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
