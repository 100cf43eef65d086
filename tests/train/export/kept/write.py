"""Write checkpoints that later releases must export with no YAML: python -m tests.train.export.kept.write FOLDER

FOLDER is a new one beside `1`. Add one whenever the description's format changes, and never write an old one again.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests.train.export.runs import EXPERTS, LORA, save_base, train

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        experts = save_base("base", "qwen3_moe", hidden_size=16, tie_word_embeddings=True, **EXPERTS)
        for name, overrides in {"mpt": ("model.d_model=16",), "lora-experts": (*experts, LORA)}.items():
            logits = train(*overrides, f"save_folder={name}", "save_weights_only=true")
            shutil.copy(f"{name}/latest-rank0.pt", folder / f"{name}.pt")
            save_file({"logits": logits}, folder / f"{name}.safetensors")
