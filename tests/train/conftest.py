import os

import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Runs write under the working directory, and set CUDA's variables."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
