"""torch has no public pytree, and Hugging Face's output classes are registered with this private one."""

from torch.utils._pytree import tree_map

__all__ = ["tree_map"]
