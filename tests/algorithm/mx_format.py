"""MXFP8 from its definition in OCP's Microscaling Formats 1.0, in float64 and with none of torch's FP8 types.

A block is 32 E4M3 elements and one E8M0 scale, which is a power of two. Elements round to the nearest, ties to even.
"""

import torch

BLOCK = 32
# By bit pattern: four bits of exponent with a bias of 7, then three of mantissa. The last pattern is NaN.
E4M3 = torch.tensor(
    [(bits % 8 / 8 + (bits >= 8)) * 2.0 ** (max(bits // 8, 1) - 7) for bits in range(127)], dtype=torch.float64
)
E8M0 = 2.0 ** torch.arange(-127, 128, dtype=torch.float64)


def smallest_scale_that_fits(largest):
    """The format leaves the choice of scale open. This is cuBLAS's and TE's."""
    return E8M0[torch.searchsorted(E8M0 * E4M3[-1], largest)]


def scale_of_section_6_3(largest):
    """The standard's own example, which clips a largest value whose mantissa is over 1.75."""
    return 2.0 ** (largest.log2().floor() - 8)


def rounded(matrix, choose_scale=smallest_scale_that_fits):
    blocks = matrix.detach().double().reshape(-1, BLOCK)
    scale = choose_scale(blocks.abs().amax(1, keepdim=True))
    sizes = (blocks.abs() / scale).clamp(max=E4M3[-1])
    above = torch.searchsorted(E4M3, sizes).clamp(min=1)
    up, down = E4M3[above] - sizes, sizes - E4M3[above - 1]
    bits = torch.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)
    return (blocks.sign() * E4M3[bits] * scale).reshape(matrix.shape)


def linear(x, weight, gradient):
    """A layer's output, and the gradients of its input and weight. Blocks run along the axis that is summed over."""
    padded_x, padded_gradient = (torch.nn.functional.pad(rows.T, (0, -len(rows) % BLOCK)) for rows in (x, gradient))
    return (
        rounded(x) @ rounded(weight).T,
        rounded(gradient) @ rounded(weight.T).T,
        rounded(padded_gradient) @ rounded(padded_x).T,
    )


def blackwell_matmul(left, right, left_scales, right_scales, bias=None, out_dtype=None):
    """Stands in for `torch._scaled_mm`, which takes block scales only on a GPU."""
    assert bias is None and left.dtype == right.dtype == torch.float8_e4m3fn
    assert left.is_contiguous() and right.T.is_contiguous()
    return (_scaled(left, left_scales) @ _scaled(right.T, right_scales).T).to(out_dtype)


def _scaled(elements, scales):
    """cuBLAS wants scales in tiles of 128 rows and 4 blocks, with rows that lie 32 apart side by side."""
    row, block = torch.arange(len(elements))[:, None], torch.arange(elements.shape[1]) // BLOCK
    tile = row // 128 * -(-elements.shape[1] // (4 * BLOCK)) + block // 4
    position = 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
    return elements.double() * E8M0[scales.view(torch.uint8)[position].long()]
