"""Block-sparse GEMMs. Matrices come as TMA descriptors, which read zeros past every edge.

A `Table` has a line for each row of blocks, the fullest first, made of `pairs` pairs: (the row, its count of blocks),
then (column, index among the packed blocks) for each block. The remaining pairs, one at least, point past the edge.
"""

import triton
import triton.language as tl

MAX_BUNDLED = tl.constexpr(8)


@triton.jit
def _schedule(bundles, strips, group):
    """This program's bundle of lines and its strip of tokens. A `group` of strips stays in L2 for every bundle."""
    first = tl.program_id(0) // (group * bundles) * group
    width = tl.minimum(group, strips - first)
    within = tl.program_id(0) - first * bundles
    return within // width, first + within % width


@triton.jit
def _line_start(bundle, bundles, turn, pairs):
    """Lines are dealt out back and forth, so that a bundle given a long one is next given a short one."""
    return (turn * bundles + tl.where(turn % 2 == 0, bundle, bundles - 1 - bundle)) * pairs * 2


@triton.jit
def _store(Y, Bias, acc, token, left, SWAP_AB: tl.constexpr):
    if SWAP_AB:
        acc = acc.T
    if Bias is not None:
        column = left + tl.arange(0, acc.shape[1])
        acc += tl.load(Bias + column, column < Y.shape[1]).to(tl.float32)[None, :]
    Y.store([token, left], acc.to(Y.dtype))


@triton.jit(do_not_specialize=["bundles", "bundled", "pairs", "strips", "group"])
def bsr_gemm(
    X, W, Y, Bias, Table, bundles, bundled, pairs, strips, group,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PACKED: tl.constexpr, TRANSPOSED: tl.constexpr,
    X_TRANSPOSED: tl.constexpr, SWAP_AB: tl.constexpr, SUBTILE: tl.constexpr,
):  # fmt: skip
    """Y = X @ W.T + Bias; X @ W if TRANSPOSED, with a table of columns.

    One loop runs through the blocks of all `bundled` lines of a program. Lines are short, and the next one's loads
    have to be under way while this one's result is written. An empty line takes one block's time, to write its zeros.
    """
    PARTS: tl.constexpr = BLOCK // BLOCK_K
    bundle, strip = _schedule(bundles, strips, group)
    token, turns = strip * BLOCK_M, tl.arange(0, MAX_BUNDLED)
    counts = tl.load(Table + _line_start(bundle, bundles, turns, pairs) + 1, turns < bundled)
    blocks = tl.sum(tl.where(turns < bundled, tl.maximum(counts, 1), 0))

    acc = tl.zeros((BLOCK, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK), tl.float32)
    turn, step, steps, start, own, other, index = 0, 0, 0, 0, 0, 0, 0
    for _ in range(blocks * PARTS):
        if step == steps:
            turn, step, start = turn + 1, 0, _line_start(bundle, bundles, turn, pairs)
            own, steps = tl.load(Table + start) * BLOCK, tl.maximum(tl.load(Table + start + 1), 1) * PARTS
            other, index = tl.load(Table + start + 2), tl.load(Table + start + 3)
        part = step % PARTS * BLOCK_K
        k = other * BLOCK + part
        x = X.load([k, token]).T if X_TRANSPOSED else X.load([token, k])
        if TRANSPOSED:
            w = W.load([index * BLOCK + part, 0] if PACKED else [k, own])
        else:
            w = W.load([index * BLOCK, part] if PACKED else [own, k]).T
        step += 1
        # Prefetched a step ahead. Loaded where it is used, it would take half of the pipeline's stages.
        following = Table + start + 2 + step // PARTS * 2
        other, index = tl.load(following), tl.load(following + 1)
        acc = tl.dot(w.T, x.T, acc) if SWAP_AB else tl.dot(x, w, acc)
        if step == steps:
            if SUBTILE:  # leaves shared memory for one more stage
                first, second = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
                _store(Y, Bias, first, token, own, SWAP_AB)
                if SWAP_AB:
                    _store(Y, Bias, second, token + BLOCK_M // 2, own, SWAP_AB)
                else:
                    _store(Y, Bias, second, token, own + BLOCK // 2, SWAP_AB)
            else:
                _store(Y, Bias, acc, token, own, SWAP_AB)
            acc = tl.zeros_like(acc)


@triton.jit(do_not_specialize=["tokens", "pairs"])
def bsr_gemm_small(
    X, W, Bias, Table, Y, tokens, pairs, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    """Y = X @ W.T + Bias, for packed blocks. It takes pointers, since descriptors cost the host more than it runs."""
    line, side = Table + tl.program_id(0) * pairs * 2, tl.arange(0, BLOCK)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    acc = tl.zeros((BLOCK_M, BLOCK), tl.float32)
    for step in tl.range(tl.load(line + 1), num_stages=2):
        k, index = tl.load(line + 2 + step * 2) * BLOCK + side[None, :], tl.load(line + 3 + step * 2)
        x = tl.load(X + token * INPUTS + k, (token < tokens) & (k < INPUTS), 0)
        acc = tl.dot(x, tl.load(W + (index * BLOCK + side[None, :]) * BLOCK + side[:, None]), acc)
    column = tl.load(line) * BLOCK + side[None, :]
    if Bias is not None:
        acc += tl.load(Bias + column, column < OUTPUTS).to(tl.float32)
    tl.store(Y + token * OUTPUTS + column, acc, (token < tokens) & (column < OUTPUTS))


@triton.jit(do_not_specialize=["pairs", "tokens"])
def bsr_weight_gradient(
    Rows, Columns, Grad, Table, pairs, tokens, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PACKED: tl.constexpr
):  # fmt: skip
    """The kept blocks of Rows.T @ Columns. There is a program for every place that a block could have."""
    line, slot = Table + tl.program_id(0) // (pairs - 2) * pairs * 2, tl.program_id(0) % (pairs - 2)
    if slot < tl.load(line + 1):
        top, left = tl.load(line) * BLOCK, tl.load(line + 2 + slot * 2) * BLOCK
        acc = tl.zeros((BLOCK, BLOCK), tl.float32)
        for token in range(0, tokens, BLOCK_K):
            acc = tl.dot(Rows.load([token, top]).T, Columns.load([token, left]), acc)
        Grad.store([tl.load(line + 3 + slot * 2) * BLOCK, 0] if PACKED else [top, left], acc.to(Grad.dtype))
