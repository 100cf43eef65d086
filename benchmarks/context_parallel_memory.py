"""A rank's activation memory with sequences split between two gloo ranks, over that with whole sequences.

    python -m benchmarks.context_parallel_memory

It is the peak of a forward and backward on a CPU, beyond the weights and gradients, from the allocator's own events.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import torch

from composer_ext.core.options import Options
from composer_ext.core.transform import transform
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.sequence_split import connect
from composer_ext.train.models.language_model import LanguageModel
from tests.planner.runs import levels
from tests.ranks import run_ranks
from tests.train.models.small import mpt
from tests.train.models.small_hf import from_config

TARGET, LENGTH, DEGREE = 0.55, 2048, 2
MPT = {"d_model": 128, "n_heads": 8, "n_layers": 4, "vocab_size": 256, "max_seq_len": LENGTH}
LLAMA = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 448}
LLAMA |= {"num_hidden_layers": 4, "vocab_size": 256, "max_position_embeddings": LENGTH}
CHECKPOINTS = {"none": {"targets": "none"}, "every block": {}}


def peaks(model: LanguageModel, checkpoint: dict[str, str], rank: int) -> list[int]:
    applied = transform(model.train(), Options(fp8={"backend": "none"}, checkpoint=checkpoint, compile=False))
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(LENGTH)[None] % 256)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    found = []
    for degree in (1, DEGREE):
        model.split_sequences(degree, LENGTH, rank % degree)
        found.append(max(levels(lambda: applied.forward_backward(lambda: model(batch)["loss"]))))
    return found


def on_a_rank() -> dict[tuple[str, str], list[int]]:
    rank = torch.distributed.get_rank()
    connect(RankLayout(DEGREE, rank=rank, context_parallel_size=DEGREE), "cpu")
    with tempfile.TemporaryDirectory() as folder:
        models = {"MPT": lambda: mpt(**MPT), "Llama": lambda: from_config(Path(folder), "llama", LLAMA)}
        return {
            (name, way): peaks(models[name](), CHECKPOINTS[way], rank) for name, way in product(models, CHECKPOINTS)
        }


def main() -> int:
    ranks, ratios = run_ranks(DEGREE, on_a_rank), []
    print("| Model | Checkpointed | Whole, MiB | Degree 2, MiB | Ratio |\n|---|---|---|---|---|")
    for (name, way), (whole, _) in ranks[0].items():
        split = max(found[name, way][1] for found in ranks)
        ratios.append(split / whole)
        print(f"| {name} | {way} | {whole / 2**20:.1f} | {split / 2**20:.1f} | {ratios[-1]:.3f} |")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
