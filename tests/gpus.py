"""Keep a machine's GPUs from the tests that are not marked `gpu`, which expect a CPU's results.

CUDA reads its list of devices once in a process, so the marked tests need a run of their own.
"""

import os
import sys
from importlib.util import find_spec

# Set for child processes.
HIDDEN = "TESTS_HIDE_GPUS"


def selects_only_gpu_tests(expression):
    """Whether `pytest -m expression` can select no other test."""
    words = expression.split()
    return words[:2] in (["gpu"], ["gpu", "and"]) and "or" not in words


def hide_gpus():
    os.environ.update({"CUDA_VISIBLE_DEVICES": "", HIDDEN: "1"})
    # With no GPU in sight an installed TE raises on import, and so would Composer. The harness brings its own.
    if "TE_VERSION" not in os.environ and find_spec("transformer_engine"):
        sys.modules["transformer_engine"] = None
