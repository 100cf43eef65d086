"""Will this run work? python scripts/check_env.py [YAML] [key=value ...]"""

import sys

from composer_ext.cli.main import main

if __name__ == "__main__":
    main(["check", *sys.argv[1:]])
