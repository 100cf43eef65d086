"""`composer-ext train`."""

import os
import time

from composer_ext.cli.arguments import Overrides, Yaml
from composer_ext.errors import ComposerExtError

_SECONDS_FOR_FIRST_RANK = 3


def train(yaml: Yaml, overrides: Overrides = None) -> None:
    """Train the model that a YAML describes.

    On several GPUs: composer -c composer-ext train YAML
    """
    from composer_ext.train.config.load import load_config
    from composer_ext.train.preflight.gate import preflight

    try:
        config = load_config(yaml, overrides or [])
        preflight(config, yaml, overrides or [])
    except ComposerExtError:
        # Every rank finds the same mistake. The launcher ends the others once the first has said so.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        raise

    # Only now: importing Composer is slow, and fails beside a broken Transformer Engine.
    from composer_ext.train.run import run

    run(config)
