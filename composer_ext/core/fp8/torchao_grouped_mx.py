"""The mxfp8 recipe's grouped products: torchao's cast, with the scales laid out as Blackwell's kernel reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_ext.compat.grouped_mm import grouped_mm, scaled_grouped_mm
from composer_ext.compat.torchao_mx import cast_to_mx, rounded_to_mx

# The kernel reads scales in tiles of 128 rows by 4 scales, and each group starts a new tile. Groups that are multiples
# of 128 rows fill whole tiles along either axis, so that no shape depends on them.
KERNEL_TILE = 128


def mx_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    (left_values, left_scales), (right_values, right_scales) = cast_to_mx(left), cast_to_mx(right)
    left_tiles, right_tiles = _tiles(left_scales), _tiles(right_scales)
    if right.dim() == 3:
        scales = left_tiles.view(len(left), -1), right_tiles.flatten(1)
    else:
        scales = _group_by_group(left_tiles, ends), _group_by_group(right_tiles, ends)
    return scaled_grouped_mm(left_values, right_values, *scales, ends).to(left.dtype)


def emulated_mx_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(rounded_to_mx(left), rounded_to_mx(right), ends)


def _tiles(scales: Tensor) -> Tensor:
    """By row and column of tiles. Within a tile, the rows that are 32 apart lie side by side."""
    *experts, rows, columns = scales.shape
    padded = F.pad(scales, (0, -columns % 4, 0, -rows % KERNEL_TILE))
    split = padded.view(*experts, -(-rows // KERNEL_TILE), 4, 32, -1, 4)
    return split.transpose(-4, -2).contiguous().flatten(-3)


def _group_by_group(tiles: Tensor, ends: Tensor) -> Tensor:
    """Where the groups run along the columns, all of one group's tiles come before the next group's."""
    rows, columns = (torch.arange(size, device=tiles.device) for size in tiles.shape[:2])
    bounds = F.pad(ends.long() // KERNEL_TILE, (1, 0))
    group = torch.searchsorted(bounds, columns, right=True)
    start, width = bounds[group - 1], bounds[group] - bounds[group - 1]
    places = start * len(rows) + rows.unsqueeze(1) * width + columns - start
    flat = tiles.flatten(0, 1)
    return torch.zeros_like(flat).index_copy(0, places.flatten(), flat).view(len(rows) * KERNEL_TILE, -1)
