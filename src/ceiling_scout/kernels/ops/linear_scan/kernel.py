"""The forward scan. S is the state before a chunk, and W its keys, each times beta or Mamba-2's time step. With decays
and scales left out:

    U = V for Mamba-2, or T (V - K S) for the delta rule, where T = inverse(I + strictly_lower(K W'))
    O = Q S + P U, where P = lower(Q W')
    S = S + W' U

`scan_prepare` makes P and T for all chunks at once. `scan_forward` then walks the chunks with S in registers. It holds
every matrix transposed, so that what it computes is always an MMA's left operand and never goes through shared memory.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.linear_scan.tiles_kernel import (
    DECAY,
    QUERY,
    READ,
    WRITE,
    chunk_decay,
    decays,
    dot,
    factor,
    gates,
    load_factor,
    load_scalars,
    load_square,
    load_tokens,
    scales,
    split,
    state_tile,
    store_square,
    store_tokens,
    transposed,
)


@triton.jit
def _invert(lower, CHUNK: tl.constexpr, DTYPE: tl.constexpr):
    """inverse(I - lower) - I, by block substitution: each round doubles the diagonal blocks that are inverted."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1, tl.where(rows ^ 1 == columns, lower, 0))
    terms = split(lower, DTYPE, 2)
    for level in tl.static_range(1, 6):
        if 2 ** (level + 1) <= CHUNK:
            narrow = split(inverse, DTYPE, 1)
            joined = tl.where((rows >> level) ^ 1 == columns >> level, dot(narrow, (terms[0],)), 0)
            inverse += dot(split(joined, DTYPE, 1), narrow)
    if not DTYPE.is_fp32():  # one step of Newton's method doubles the bits that are right
        narrow = split(inverse, DTYPE, 1)
        inverse = narrow[0].to(tl.float32)
        residual = tl.where(rows == columns, 0, dot(narrow, terms) - inverse)
        inverse += dot(split(residual * 2.0**10, DTYPE, 1), narrow) * 2.0**-10  # else it would be subnormal
    return tl.where(rows == columns, 0, inverse)


@triton.jit(do_not_specialize=["length", "gate_batch", "beta_batch"])
def scan_prepare(
    Q, K, Gate, Beta, Rate, GateBias, Scores, Inverses, FactorValues,
    gate_batch, gate_token, gate_head, beta_batch, beta_token, beta_head, length, scale, eps, low, high,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr, TERMS: tl.constexpr, OUT_TERMS: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = Scores.dtype
    program, chunks = tl.program_id(0), tl.cdiv(length, CHUNK)
    head, chunk, batch = program % HEADS, program // HEADS % chunks, program // HEADS // chunks
    index, tokens = (batch * HEADS + head) * chunks + chunk, tl.arange(0, CHUNK)
    rows = chunk * CHUNK + tokens

    gate = load_scalars(Gate, batch, rows, head, gate_batch, gate_token, gate_head, length)
    log_decay, weight = gates(gate, Rate, GateBias, head, low, high, SOFTPLUS)
    if Beta is not None:
        weight = load_scalars(Beta, batch, rows, head, beta_batch, beta_token, beta_head, length)
    q = load_tokens(Q, batch, chunk * CHUNK, head // GROUP, 0).to(DTYPE)
    k = load_tokens(K, batch, chunk * CHUNK, head // GROUP, 0).to(DTYPE)
    q_scale, k_scale, similarities = scales(q, k, eps, NORMALIZE)
    q_scale, weight = q_scale * scale, weight * k_scale
    since_start, until_end, between = decays(tl.where(rows < length, log_decay, 0), CHUNK)
    tl.store(factor(FactorValues, index, QUERY, CHUNK), q_scale * since_start)
    tl.store(factor(FactorValues, index, WRITE, CHUNK), weight * until_end)
    tl.store(factor(FactorValues, index, DECAY, CHUNK), since_start)
    between *= weight[None, :]
    store_square(Scores, index, dot((q,), (k.T,)) * between * q_scale[:, None], OUT_TERMS)
    if Beta is not None:
        tl.store(factor(FactorValues, index, READ, CHUNK), k_scale * since_start)
        lower = tl.where(tokens[:, None] > tokens[None, :], similarities * between * -k_scale[:, None], 0)
        # Wherever the recurrence is stable these values are of order 1, so float16's three more bits come free.
        inverse = _invert(lower, CHUNK, tl.float16 if q.dtype == tl.bfloat16 else tl.float32)
        store_square(Inverses, index, inverse, TERMS)


@triton.jit(do_not_specialize=["length"])
def scan_forward(
    Q, K, V, Skip, Scores, Inverses, Factors, FactorValues, Initial, Final, Out, States, Updates, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr, TERMS: tl.constexpr, OUT_TERMS: tl.constexpr,
    KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
    KEY_MAJOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For the backward pass it writes each chunk's S and U to `States` and `Updates`, and no `Out` or `Final`."""
    DTYPE: tl.constexpr = Scores.dtype
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, column, chunks = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK_V, tl.cdiv(length, CHUNK)
    batch, head = sequence // HEADS, sequence % HEADS
    keys, values = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)

    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    if Initial is not None:
        place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
        state = tl.load(Initial + place, in_state, 0).to(tl.float32)
    if Skip is not None:
        skip = tl.load(Skip + head).to(tl.float32)
    for chunk in tl.range(chunks, num_stages=STAGES):
        index, start = sequence * chunks + chunk, chunk * CHUNK
        k = load_tokens(K, batch, start, head // GROUP, 0).to(DTYPE)
        update = load_tokens(V, batch, start, head, column).T
        if States is not None:
            store_tokens(States, state, index, column, 0, 0)
        if Inverses is not None:
            update -= dot(split(state, DTYPE), (k.T,)) * load_factor(Factors, index, READ)
            update += dot(split(update, DTYPE), transposed(load_square(Inverses, index, CHUNK, TERMS)))
        if Updates is not None:
            store_tokens(Updates, update.T, batch, start, head, column)
        if Out is not None:
            q = load_tokens(Q, batch, start, head // GROUP, 0).to(DTYPE)
            out = dot(split(state, DTYPE, OUT_TERMS), (q.T,)) * load_factor(Factors, index, QUERY)
            if Skip is not None:
                out += update * skip
            out += dot(split(update, DTYPE, OUT_TERMS), transposed(load_square(Scores, index, CHUNK, OUT_TERMS)))
            store_tokens(Out, out.T, batch, start, head, column)
        written = dot(split(update * load_factor(Factors, index, WRITE), DTYPE), (k,))
        state = state * chunk_decay(FactorValues, index, CHUNK) + written
    if Final is not None:
        place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
        tl.store(Final + place, state, in_state)


@triton.jit
def scan_step(
    Q, K, V, Gate, Beta, Rate, GateBias, Skip, Initial, Out, Final,
    q_batch, q_head, k_batch, k_head, v_batch, v_head, gate_batch, gate_head, beta_batch, beta_head,
    scale, eps, low, high,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, KEY_MAJOR: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """One token, in float32. `Final` may be `Initial`: each value is read and written by one program."""
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    sequence = tl.program_id(0).to(tl.int64) // PARTS
    batch, head = sequence // HEADS, sequence % HEADS
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)

    state = tl.load(Initial + place, in_state, 0).to(tl.float32)
    q = tl.load(Q + batch * q_batch + head // GROUP * q_head + keys, keys < KEY_DIM, 0).to(tl.float32)
    k = tl.load(K + batch * k_batch + head // GROUP * k_head + keys, keys < KEY_DIM, 0).to(tl.float32)
    v = tl.load(V + batch * v_batch + head * v_head + values, values < VALUE_DIM, 0).to(tl.float32)
    gate = tl.load(Gate + batch * gate_batch + head * gate_head)
    log_decay, weight = gates(gate, Rate, GateBias, head, low, high, SOFTPLUS)
    if NORMALIZE:
        q /= tl.sqrt(tl.sum(q * q) + eps)
        k /= tl.sqrt(tl.sum(k * k) + eps)
    state *= tl.exp(log_decay)
    update = v * weight
    if Beta is not None:
        beta = tl.load(Beta + batch * beta_batch + head * beta_head).to(tl.float32)
        if Rate is not None:
            beta = tl.sigmoid(beta)
        update = beta * (v - tl.sum(state * k[None, :], 1))
    state += update[:, None] * k[None, :]
    out = tl.sum(state * q[None, :], 1) * scale
    if Skip is not None:
        out += v * tl.load(Skip + head).to(tl.float32)
    tl.store(Final + place, state, in_state)
    tl.store(Out + sequence * VALUE_DIM + values, out, values < VALUE_DIM)
