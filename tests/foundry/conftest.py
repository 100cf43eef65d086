import os

import pytest


@pytest.fixture(scope="session")
def foundry_python():
    """The interpreter of an environment with llm-foundry and composer-ext."""
    if python := os.environ.get("COMPOSER_EXT_FOUNDRY_PYTHON"):
        return python
    pytest.fail("Set COMPOSER_EXT_FOUNDRY_PYTHON to the python of an environment with llm-foundry, as .ci/run does.")
