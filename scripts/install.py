"""Install composer-ext beside the torch that is there: python scripts/install.py [--te] [--flash-attn]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"composer-ext needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    clone = Path(__file__).resolve().parents[1]
    sys.path.insert(0, str(clone))
    from composer_ext.environment.installer.command import main

    sys.exit(main(sys.argv[1:], clone))
