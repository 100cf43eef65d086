"""The peak memory of `composer-ext export`, against the size of the model: a Llama of 1.1 billion parameters.

python -m benchmarks.export_memory

It needs Linux, 5 GiB of memory to write the checkpoints, and 13 GiB of temporary disk space.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from transformers import LlamaConfig

from composer_ext.train.config.load import load_config
from composer_ext.train.data.tokenizer import build_tokenizer
from composer_ext.train.export.description import describe
from composer_ext.train.models.build import build_model

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
CASES = [("full.pt", []), ("sharded", []), ("sharded", ["--fp8"])]
# The high-water mark of the process's resident memory, in KiB: after the imports, and at the end.
EXPORT = """
import re, sys
from pathlib import Path
import composer_ext.train.export.from_checkpoint
from composer_ext.cli.main import app
def peak():
    return re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
imported = peak()
app(["export", *sys.argv[1:]], standalone_mode=False)
print(imported, peak())
"""


def write_checkpoints(folder: Path) -> int:
    """In Composer's layout. The sharded one is from a single rank, whose chunks are the largest. Returns the bytes."""
    LlamaConfig(**SIZES).save_pretrained(folder)
    model_keys = f"model={{name: hf_causal_lm, pretrained: false, pretrained_model_name_or_path: '{folder}'}}"
    config = load_config("quickstart", ["model=null", model_keys])
    model = build_model(config.model, meta=True)
    description = describe(config, model, build_tokenizer(config.tokenizer))
    weights = {name: torch.full(tensor.shape, 0.01) for name, tensor in model.state_dict().items()}
    checkpoint = {"state": {"model": weights, "integrations": {"composer_ext": description.packed()}}}
    torch.save(checkpoint, folder / "full.pt")
    dcp.save(checkpoint, checkpoint_id=folder / "sharded", no_dist=True)
    return sum(tensor.nbytes for tensor in weights.values())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = write_checkpoints(folder)
        print(f"The weights are {size / 2**30:.2f} GiB in fp32.\n")
        print("| Export | Peak, GiB | Of which imports, GiB | Peak / weights |\n|---|---|---|---|")
        for checkpoint, flags in CASES:
            command = [sys.executable, "-c", EXPORT, folder / checkpoint, folder / "out", *flags]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            imported, peak = (int(kibibytes) * 2**10 for kibibytes in output.split())
            figures = f"{peak / 2**30:.2f} | {imported / 2**30:.2f} | {peak / size:.2f}"
            print(f"| {' '.join([checkpoint, *flags])} | {figures} |", flush=True)
            shutil.rmtree(folder / "out")


if __name__ == "__main__":
    main()
