"""What importing the package loads."""

import subprocess
import sys


def test_the_algorithm_loads_neither_the_train_script_nor_the_planner():
    program = "import sys; from composer_ext import FP8Checkpointing; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "composer_ext.core.transform" in loaded
    unwanted = ("composer_ext.train", "composer_ext.planner", "composer_ext.cli", "composer_ext.compat.tracing")
    assert not [name for name in loaded if name.startswith(unwanted)]
