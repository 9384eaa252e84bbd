"""How an elementwise kernel divides contiguous (groups, rows, width): a program takes a band of one group's rows."""

import triton
import triton.language as tl
from torch import Tensor

from colofast.kernels.launch import Config, cdiv, next_power_of_2, precision_key
from colofast.kernels.tables import tuned


@triton.jit
def band(
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, STEPS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's group, its band (counted over all groups), the band's first row and length, and its columns."""
    chunks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    index, bands = tl.program_id(0) // chunks, tl.cdiv(rows, BLOCK_R * STEPS)
    group, start = (index // bands).to(tl.int64), index % bands * (BLOCK_R * STEPS)
    cols = tl.program_id(0) % chunks * BLOCK_C + tl.arange(0, BLOCK_C)
    return group, index.to(tl.int64), group * rows + start, rows - start, cols


@triton.jit
def band_tile(
    step: tl.tensor, first: tl.tensor, count: tl.tensor, cols: tl.tensor, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One step's rows as a column, and which elements of the tile exist."""
    row = step * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    return first + row, (row < count) & (cols[None, :] < WIDTH)


class Bands:
    """The grid and the constants of such a kernel. A matrix is one group. A band has `steps` tiles by default."""

    def __init__(self, name: str, x: Tensor, steps: int) -> None:
        groups, rows, width = x.shape if x.ndim == 3 else (1, *x.shape)
        default = {"tile": 2048, "widest": 256, "STEPS": steps, "num_warps": 4}
        config = tuned(name, precision_key(x.dtype), default, x.device)
        divisor = width & -width  # the largest power of two that leaves no lane idle
        block_c = min(divisor if divisor >= 32 else next_power_of_2(width), config.pop("widest"))
        block_r = config.pop("tile") // block_c
        self.count = cdiv(rows, block_r * config["STEPS"])  # in each group
        self.grid = (groups * self.count * cdiv(width, block_c),)
        self.meta: Config = {"WIDTH": width, "BLOCK_R": block_r, "BLOCK_C": block_c, **config}
