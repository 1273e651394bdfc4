"""The forward scan. With S the state before a chunk, and decays and scales left out:

    U = V for Mamba-2, or T beta (V - K S) for the delta rule, where T = inverse(I + beta * strictly_lower(K K'))
    O = Q S + P U, where P = lower(Q K')
    S = S + K' U

`scan_prepare` makes P and T for all chunks at once. `scan_forward` then walks the chunks with S in registers. It holds
every matrix transposed, so that what it computes is always an MMA's left operand and never goes through shared memory.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.common.pdl_kernel import pdl_launch_dependents, pdl_wait
from ceiling_scout.kernels.ops.linear_scan.tiles_kernel import (
    BETA,
    DECAY,
    QUERY,
    READ,
    WRITE,
    chunk_decay,
    decays,
    dot,
    factor,
    gates,
    inverse_norm,
    load_rows,
    square,
    state_tile,
    store_rows,
)


@triton.jit
def _invert(lower, CHUNK: tl.constexpr, DTYPE: tl.constexpr):
    """inverse(I + lower) - I, by block substitution: each round doubles the diagonal blocks that are inverted."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1, tl.where(apart == 1, -lower, 0)).to(DTYPE)
    lower = lower.to(DTYPE)
    for level in tl.static_range(1, 6):
        if CHUNK >> level > 1:
            joining = tl.where(apart >> level == 1, lower, 0).to(DTYPE)
            inverse -= dot(dot(inverse, joining), inverse).to(DTYPE)
    return tl.where(apart == 0, 0, inverse)


@triton.jit(do_not_specialize=["length", "gate_batch", "beta_batch"])
def scan_prepare(
    Q, K, Gate, Beta, Rate, GateBias, Scores, Inverses, Factors,
    q_batch, q_token, q_head, k_batch, k_token, k_head,
    gate_batch, gate_token, gate_head, beta_batch, beta_token, beta_head, length, scale, eps, low, high,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = Scores.dtype.element_ty
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    head, chunk, batch = program % HEADS, program // HEADS % chunks, program // HEADS // chunks
    index = (batch * HEADS + head) * chunks + chunk
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    rows = chunk * CHUNK + tokens
    is_real = rows < length

    q = load_rows(Q + batch * q_batch + head // GROUP * q_head, rows, q_token, length, keys, KEY_DIM).to(DTYPE)
    k = load_rows(K + batch * k_batch + head // GROUP * k_head, rows, k_token, length, keys, KEY_DIM).to(DTYPE)
    gate = tl.load(Gate + batch * gate_batch + head * gate_head + rows * gate_token, is_real, 0)
    log_decay, k_scale = gates(gate, Rate, GateBias, head, low, high, SOFTPLUS)
    since_start, until_end, between = decays(tl.where(is_real, log_decay, 0), CHUNK)
    q_scale = tl.zeros_like(k_scale) + scale
    if NORMALIZE:
        q_scale *= inverse_norm(q, eps, 1)
        k_scale *= inverse_norm(k, eps, 1)
    tl.store(factor(Factors, index, QUERY, CHUNK), q_scale * since_start)
    tl.store(factor(Factors, index, WRITE, CHUNK), k_scale * until_end)
    tl.store(factor(Factors, index, DECAY, CHUNK), since_start)
    between *= k_scale[None, :]
    tl.store(Scores + square(index, CHUNK), (dot(q, k.T) * between * q_scale[:, None]).to(DTYPE))
    if Beta is not None:
        beta = tl.load(Beta + batch * beta_batch + head * beta_head + rows * beta_token, is_real, 0).to(tl.float32)
        tl.store(factor(Factors, index, BETA, CHUNK), beta)
        tl.store(factor(Factors, index, READ, CHUNK), beta * k_scale * since_start)
        lower = tl.where(tokens[:, None] > tokens[None, :], dot(k, k.T) * between * (beta * k_scale)[:, None], 0)
        # Wherever the recurrence is stable these values are of order 1, so float16's three more bits come free.
        inverse = _invert(lower, CHUNK, tl.float32 if tl.float32 == DTYPE else tl.float16)
        tl.store(Inverses + square(index, CHUNK), inverse.to(tl.float32).to(DTYPE))


@triton.jit(do_not_specialize=["length"])
def scan_forward(
    Q, K, V, Skip, Scores, Inverses, Factors, Initial, Out, Final, States, Updates,
    q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token, v_head, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, KEY_MAJOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For the backward pass it writes each chunk's S and U to `States` and `Updates`, and no `Out` or `Final`."""
    DTYPE: tl.constexpr = Scores.dtype.element_ty
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    sequence = program // PARTS
    batch, head = sequence // HEADS, sequence % HEADS
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    V += batch * v_batch + head * v_head
    dense = (batch * length * HEADS + head) * VALUE_DIM

    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    if Initial is not None:
        place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
        state = tl.load(Initial + place, in_state, 0).to(tl.float32)
    for chunk in tl.range(chunks, num_stages=STAGES):
        index, rows = sequence * chunks + chunk, chunk * CHUNK + tl.arange(0, CHUNK)
        k = load_rows(K, rows, k_token, length, keys, KEY_DIM).to(DTYPE)
        update = load_rows(V, rows, v_token, length, values, VALUE_DIM).T.to(tl.float32)
        narrow = state.to(DTYPE)
        if Inverses is not None:
            update *= tl.load(factor(Factors, index, BETA, CHUNK))[None, :]
            update -= dot(narrow, k.T) * tl.load(factor(Factors, index, READ, CHUNK))[None, :]
            update = dot(update, tl.load(Inverses + square(index, CHUNK)).T, update)
        if Out is not None:
            q = load_rows(Q, rows, q_token, length, keys, KEY_DIM).to(DTYPE)
            out = dot(narrow, q.T) * tl.load(factor(Factors, index, QUERY, CHUNK))[None, :]
            if Skip is not None:
                out += update * tl.load(Skip + head).to(tl.float32)
            out = dot(update, tl.load(Scores + square(index, CHUNK)).T, out)
            store_rows(Out + dense, out.T, rows, HEADS * VALUE_DIM, length, values, VALUE_DIM)
        if States is not None:
            store_rows(States + index * VALUE_DIM * KEY_DIM, narrow, values, KEY_DIM, VALUE_DIM, keys, KEY_DIM)
        if Updates is not None:
            store_rows(Updates + dense, update.T, rows, HEADS * VALUE_DIM, length, values, VALUE_DIM)
        update *= tl.load(factor(Factors, index, WRITE, CHUNK))[None, :]
        state = dot(update, k, state * chunk_decay(Factors, index, CHUNK))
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
        q *= inverse_norm(q, eps, 0)
        k *= inverse_norm(k, eps, 0)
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
