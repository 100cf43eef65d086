"""Train from a YAML: composer scripts/train.py YAML [key=value ...]"""

import sys

from composer_ext.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
