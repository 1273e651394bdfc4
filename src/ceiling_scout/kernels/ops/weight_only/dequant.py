"""Dequantize packed codes to 16-bit weights, in registers. `kernels/quant/layout.py` describes the layout.

A "pair" is an int32 that holds two bfloat16, so that each instruction works on two weights. Nothing here makes a tensor
from scratch, so Gluon can call it too.
"""

import triton
import triton.language as tl


@triton.jit
def _unscaled_pair(word, SLOT: tl.constexpr, ELEMENT: tl.constexpr):
    """Each code's bits, moved to where bfloat16 reads them as the value times a tiny power of two."""
    if ELEMENT == "int4":
        pair = (word >> SLOT // 2 * 8) & (0x000F000F << SLOT % 2 * 4)
    elif ELEMENT == "e2m1" and SLOT < 3:
        pair = (word << 3 * SLOT) & 0x81C081C0
    elif ELEMENT == "e2m1":
        pair = ((word << 1) & 0x80008000) | ((word >> 5) & 0x01000100) | ((word >> 4) & 0x00C000C0)
    elif SLOT == 0:
        pair = word & (0x87F087F0 if ELEMENT == "e4m3" else 0x8FE08FE0)
    elif ELEMENT == "e4m3":
        pair = ((word << 1) & 0x80008000) | ((word >> 3) & 0x07000700) | ((word << 4) & 0x00F000F0)
    else:
        pair = ((word << 1) & 0x80008000) | ((word >> 2) & 0x0C000C00) | ((word << 5) & 0x03E003E0)
    return pair


@triton.jit
def _scale_pair(scales, word, SLOT: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr):
    """The scale of each of a thread's four words, twice."""
    if ELEMENT == "int4":  # odd slots read 16 times too large, which saves a shift
        pair = (scales & 0xFFFF) * 0x00010001 + (0 if SLOT % 2 else 0x02000200)
    elif GROUP == 16:
        pair = ((scales >> 8 * word) & 0xFF) * 0x00100010 + 0x70007000
    else:
        pair = ((scales >> 8 * (word if ELEMENT == "e2m1" else word // 2)) & 0xFF) * 0x00800080
    return pair


@triton.jit
def fma_pairs(a, b, c):
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _low(pair):
    return (pair << 16).to(tl.float32, bitcast=True)


@triton.jit
def _high(pair):
    return (pair & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def _slot(
    words, scales, word, factor, SLOT: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr
):
    """Two neighbouring weights from each word. With no `factor` they are computed as pairs, and lack it."""
    pair, scale = _unscaled_pair(words, SLOT, ELEMENT), _scale_pair(scales, word, SLOT, ELEMENT, GROUP)
    offset = (scales >> 16) * 0x00010001 if ELEMENT == "int4" else (scales & 0) | 0x80008000  # or -0
    if factor is None:
        pair = fma_pairs(pair, scale, offset)
        both = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    else:
        low, high = _low(pair) * _low(scale) + _low(offset), _high(pair) * _low(scale) + _low(offset)
        both = tl.join((low * factor).to(DTYPE), (high * factor).to(DTYPE))
    return both


@triton.jit
def dequantize(words, early, late, word, factor, ELEMENT: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr):
    """One step of weights. `words` is rows × threads × words, and `word` counts along its last side.

    `early` and `late` are each row's first and last word of scales.
    """
    BLOCK_N: tl.constexpr = words.shape[0]
    words = words.to(tl.uint32, bitcast=True)
    early, late = early.to(tl.uint32, bitcast=True)[:, None, None], late.to(tl.uint32, bitcast=True)[:, None, None]
    first = _slot(words, early, word, factor, 0, ELEMENT, GROUP, DTYPE)
    second = _slot(words, early, word, factor, 1, ELEMENT, GROUP, DTYPE)
    if ELEMENT == "int4" or ELEMENT == "e2m1":
        third = _slot(words, late, word, factor, 2, ELEMENT, GROUP, DTYPE)
        fourth = _slot(words, late, word, factor, 3, ELEMENT, GROUP, DTYPE)
        tile = tl.join(tl.join(first, second), tl.join(third, fourth)).permute(0, 2, 5, 4, 1, 3).reshape(BLOCK_N, 128)
    else:
        tile = tl.join(first, second).permute(0, 2, 4, 1, 3).reshape(BLOCK_N, 64)
    return tile
