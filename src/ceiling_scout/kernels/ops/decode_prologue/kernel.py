"""A decode step's attention mask, and its rotary cosines and sines."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["capacity", "window"])
def decode_mask(Padding, Position, Out, capacity, window, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place, behind = tl.program_id(1).to(tl.int64) * capacity + index, tl.load(Position) - index
    is_real = tl.load(Padding + place, index < capacity, 0) != 0
    tl.store(Out + place, is_real & (behind >= 0) & (behind < window), index < capacity)


@triton.jit
def rotary_tables(
    Positions, Frequencies, Cos, Sin, scale, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    angle = tl.load(Positions + row).to(tl.float32) * tl.load(Frequencies + column % COUNT).to(tl.float32)
    tl.store(Cos + row * WIDTH + column, tl.cos(angle) * scale, column < WIDTH)
    tl.store(Sin + row * WIDTH + column, tl.sin(angle) * scale, column < WIDTH)
