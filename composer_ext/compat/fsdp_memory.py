"""How long FSDP2 holds its buffers, where torch's releases differ.

Both facts were read in 2.7 and 2.16. A release between them is taken to do whichever needs more memory. The planner's
two-rank test holds them against the allocator's own events.
"""

import torch
from packaging.version import Version

_TORCH = Version(torch.__version__).release[:2]

KEEPS_LAST_GRADIENT = _TORCH < (2, 16)
"""A loop variable keeps a unit's last whole gradient alive to the end of its reduction."""

HOLDS_INPUT_OF_REDUCE_HOOK = _TORCH > (2, 7)
"""What an all-reduce hook was given stays until backward ends, as the input of FSDP's own all-reduce always does."""
