"""The scan's gradients, in the terms of `kernel.py`.

`scan_backward` walks the chunks from the last, with the state's gradient in registers:

    dU = P' dO + K dS        Z = T' dU, so that dV = beta Z        dS = dS + Q' dO - K' beta Z

With each chunk's S, dS, U and Z in memory, `scan_gradients` then takes all chunks at once.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.ops.linear_scan.tiles_kernel import (
    BETA,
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


@triton.jit(do_not_specialize=["length"])
def scan_backward(
    Q, K, GradOut, Skip, Scores, Inverses, Factors, GradFinal, GradV, GradInitial, GradStates, Solved,
    q_batch, q_token, q_head, k_batch, k_token, k_head, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, KEY_MAJOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = Scores.dtype.element_ty
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    sequence = program // PARTS
    batch, head = sequence // HEADS, sequence % HEADS
    keys, values = tl.arange(0, BLOCK_K), tl.program_id(0) % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)
    Q += batch * q_batch + head // GROUP * q_head
    K += batch * k_batch + head // GROUP * k_head
    dense = (batch * length * HEADS + head) * VALUE_DIM

    grad_state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    if GradFinal is not None:
        place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
        grad_state = tl.load(GradFinal + place, in_state, 0).to(tl.float32)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        index, rows = sequence * chunks + chunk, chunk * CHUNK + tl.arange(0, CHUNK)
        q = load_rows(Q, rows, q_token, length, keys, KEY_DIM).to(DTYPE)
        k = load_rows(K, rows, k_token, length, keys, KEY_DIM).to(DTYPE)
        grad_out = load_rows(GradOut + dense, rows, HEADS * VALUE_DIM, length, values, VALUE_DIM).T.to(tl.float32)
        narrow = grad_state.to(DTYPE)
        store_rows(GradStates + index * VALUE_DIM * KEY_DIM, narrow, values, KEY_DIM, VALUE_DIM, keys, KEY_DIM)
        grad = dot(narrow, k.T) * tl.load(factor(Factors, index, WRITE, CHUNK))[None, :]
        grad = dot(grad_out, tl.load(Scores + square(index, CHUNK)), grad)
        grad_state *= chunk_decay(Factors, index, CHUNK)
        grad_state = dot(grad_out * tl.load(factor(Factors, index, QUERY, CHUNK))[None, :], q, grad_state)
        if Inverses is not None:
            grad = dot(grad, tl.load(Inverses + square(index, CHUNK)), grad)
            store_rows(Solved + dense, grad.T, rows, HEADS * VALUE_DIM, length, values, VALUE_DIM)
            grad_state = dot(grad * -tl.load(factor(Factors, index, READ, CHUNK))[None, :], k, grad_state)
            grad *= tl.load(factor(Factors, index, BETA, CHUNK))[None, :]
        if Skip is not None:
            grad += grad_out * tl.load(Skip + head).to(tl.float32)
        store_rows(GradV + dense, grad.T, rows, HEADS * VALUE_DIM, length, values, VALUE_DIM)
    place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
    tl.store(GradInitial + place, grad_state, in_state)


@triton.jit
def _times_state(
    Rows, stride, rows, length, State,
    KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Tokens x values, times a chunk's values x keys."""
    acc = tl.zeros((rows.shape[0], BLOCK_K), tl.float32)
    for start in range(0, VALUE_DIM, BLOCK_V):
        values = start + tl.arange(0, BLOCK_V)
        state = load_rows(State, values, KEY_DIM, VALUE_DIM, tl.arange(0, BLOCK_K), KEY_DIM)
        acc = dot(load_rows(Rows, rows, stride, length, values, VALUE_DIM), state, acc)
    return acc


@triton.jit
def _through_norm(grad, x, inverse):
    """From the gradient of `x * inverse` to that of `x`."""
    unit = x.to(tl.float32) * inverse[:, None]
    return (grad - unit * tl.sum(grad * unit, 1)[:, None]) * inverse[:, None]


@triton.jit(do_not_specialize=["length", "gate_batch"])
def scan_gradients(
    Q, K, V, Gate, Rate, GateBias, Factors, GradOut, States, GradStates, Updates, Solved,
    GradQ, GradK, GradDecay, GradWeight, GradSkip,
    q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token, v_head,
    gate_batch, gate_token, gate_head, length, scale, eps, low, high,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """`GradQ` and `GradK` are for each value head. `GradWeight` is beta's, or the time step's as a write's weight."""
    DTYPE: tl.constexpr = States.dtype.element_ty
    ROW: tl.constexpr = HEADS * VALUE_DIM
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    head, chunk, batch = program % HEADS, program // HEADS % chunks, program // HEADS // chunks
    index, first = (batch * HEADS + head) * chunks + chunk, batch * length * HEADS + head
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    rows = chunk * CHUNK + tokens
    is_real, is_earlier, scalars = rows < length, tokens[:, None] > tokens[None, :], first + rows * HEADS
    V += batch * v_batch + head * v_head
    GradOut += first * VALUE_DIM
    States += index * VALUE_DIM * KEY_DIM
    GradStates += index * VALUE_DIM * KEY_DIM
    if Solved is not None:
        Solved += first * VALUE_DIM
        U, u_token = Updates + first * VALUE_DIM, ROW
    else:
        U, u_token = V, v_token

    grad_scores, grad_lower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    with_v, carried = tl.zeros((CHUNK,), tl.float32), 0.0
    for start in range(0, VALUE_DIM, BLOCK_V):
        values = start + tl.arange(0, BLOCK_V)
        update = load_rows(U, rows, u_token, length, values, VALUE_DIM).to(DTYPE)
        grad = load_rows(GradOut, rows, ROW, length, values, VALUE_DIM)
        grad_scores = dot(grad, update.T, grad_scores)
        if Solved is not None:
            grad = load_rows(Solved, rows, ROW, length, values, VALUE_DIM)
            grad_lower = dot(grad, update.T, grad_lower)
        with_v += tl.sum(grad.to(tl.float32) * load_rows(V, rows, v_token, length, values, VALUE_DIM), 1)
        state = load_rows(States, values, KEY_DIM, VALUE_DIM, keys, KEY_DIM).to(tl.float32)
        carried += tl.sum(state * load_rows(GradStates, values, KEY_DIM, VALUE_DIM, keys, KEY_DIM))

    q = load_rows(Q + batch * q_batch + head // GROUP * q_head, rows, q_token, length, keys, KEY_DIM).to(DTYPE)
    k = load_rows(K + batch * k_batch + head // GROUP * k_head, rows, k_token, length, keys, KEY_DIM).to(DTYPE)
    gate = tl.load(Gate + batch * gate_batch + head * gate_head + rows * gate_token, is_real, 0)
    log_decay, k_scale = gates(gate, Rate, GateBias, head, low, high, SOFTPLUS)
    since_start, until_end, between = decays(tl.where(is_real, log_decay, 0), CHUNK)
    q_inverse = tl.zeros_like(k_scale) + 1
    if NORMALIZE:
        q_inverse, k_scale = inverse_norm(q, eps, 1), inverse_norm(k, eps, 1)

    # A token's log decay is in every pair of tokens that lies across it. `pairs` holds each pair's gradient.
    grad_scores *= between * scale
    pairs = grad_scores * dot(q, k.T) * q_inverse[:, None] * k_scale[None, :]
    of_q, of_k = (grad_scores * k_scale[None, :]).to(DTYPE), (grad_scores * q_inverse[:, None]).to(DTYPE)
    if Solved is not None:
        beta = tl.load(factor(Factors, index, BETA, CHUNK))
        grad_lower = tl.where(is_earlier, -grad_lower * between, 0)
        of_beta = grad_lower * dot(k, k.T) * k_scale[:, None] * k_scale[None, :]
        with_v += tl.sum(of_beta, 1)
        pairs += of_beta * beta[:, None]
        grad_lower *= beta[:, None]
        of_both_k = ((grad_lower + grad_lower.T) * k_scale[None, :]).to(DTYPE)
    pairs = tl.where(is_earlier, pairs, 0)
    grad_decay = tl.sum(tl.where(is_earlier, tl.cumsum(pairs, 0, reverse=True), 0), 1)

    grad_q = _times_state(GradOut, ROW, rows, length, States, KEY_DIM, BLOCK_K, VALUE_DIM, BLOCK_V)
    grad_q *= (since_start * scale)[:, None]
    reads = tl.sum(grad_q * q, 1) * q_inverse
    grad_q = dot(of_q, k, grad_q)
    if NORMALIZE:
        grad_q = _through_norm(grad_q, q, q_inverse)
    store_rows(GradQ + first * KEY_DIM, grad_q, rows, HEADS * KEY_DIM, length, keys, KEY_DIM)

    grad_k = _times_state(U, u_token, rows, length, GradStates, KEY_DIM, BLOCK_K, VALUE_DIM, BLOCK_V)
    grad_k *= until_end[:, None]
    writes = tl.sum(grad_k * k, 1) * k_scale
    grad_k = dot(of_k.T, q, grad_k)
    if Solved is not None:
        recalled = _times_state(Solved, ROW, rows, length, States, KEY_DIM, BLOCK_K, VALUE_DIM, BLOCK_V)
        of_beta_too = tl.sum(recalled * k, 1) * k_scale * since_start
        reads -= beta * of_beta_too
        tl.store(GradWeight + scalars, with_v - of_beta_too, is_real)
        grad_k = dot(of_both_k, k, grad_k - recalled * (beta * since_start)[:, None])
    else:
        tl.store(GradWeight + scalars, tl.sum(grad_k * k, 1), is_real)
        tl.store(GradSkip + scalars, with_v, is_real)
    grad_k = _through_norm(grad_k, k, k_scale) if NORMALIZE else grad_k * k_scale[:, None]
    store_rows(GradK + first * KEY_DIM, grad_k, rows, HEADS * KEY_DIM, length, keys, KEY_DIM)

    grad_decay += tl.sum(tl.where(is_earlier, writes[None, :], reads[None, :]), 1)
    tl.store(GradDecay + scalars, grad_decay + carried * chunk_decay(Factors, index, CHUNK), is_real)
