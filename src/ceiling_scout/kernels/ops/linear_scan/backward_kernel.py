"""The scan's gradients, in the terms of `kernel.py`.

`scan_backward` walks the chunks from the last, with the state's gradient in registers:

    dV = T' (P' dO + W dS)        dS = dS + Q' dO - K' dV

With each chunk's S, dS, U and dV in memory, `scan_gradients` then takes all chunks at once.
"""

import triton
import triton.language as tl

from ceiling_scout.kernels.ops.linear_scan.tiles_kernel import (
    QUERY,
    READ,
    WRITE,
    chunk_decay,
    decays,
    dot,
    gates,
    load_factor,
    load_scalars,
    load_square,
    load_tokens,
    scales,
    split,
    state_tile,
    store_tokens,
    transposed,
)


@triton.jit(do_not_specialize=["length"])
def scan_backward(
    Q, K, GradOut, Skip, Scores, Inverses, Factors, FactorValues, GradFinal, GradInitial, GradV, GradStates, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr, TERMS: tl.constexpr, OUT_TERMS: tl.constexpr,
    KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
    KEY_MAJOR: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = Scores.dtype
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, column, chunks = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK_V, tl.cdiv(length, CHUNK)
    batch, head = sequence // HEADS, sequence % HEADS
    keys, values = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)

    place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
    grad_state = tl.load(GradFinal + place, in_state, 0).to(tl.float32)
    if Skip is not None:
        skip = tl.load(Skip + head).to(tl.float32)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        index, start = sequence * chunks + chunk, chunk * CHUNK
        q = load_tokens(Q, batch, start, head // GROUP, 0).to(DTYPE)
        k = load_tokens(K, batch, start, head // GROUP, 0).to(DTYPE)
        grad_out = load_tokens(GradOut, batch, start, head, column).T
        store_tokens(GradStates, grad_state, index, column, 0, 0)
        grad = dot(split(grad_state, DTYPE), (k.T,)) * load_factor(Factors, index, WRITE)
        grad += dot(split(grad_out, DTYPE), load_square(Scores, index, CHUNK, OUT_TERMS))
        grad_state *= chunk_decay(FactorValues, index, CHUNK)
        grad_state += dot(split(grad_out * load_factor(Factors, index, QUERY), DTYPE), (q,))
        if Inverses is not None:
            grad += dot(split(grad, DTYPE), load_square(Inverses, index, CHUNK, TERMS))
            grad_state -= dot(split(grad * load_factor(Factors, index, READ), DTYPE), (k,))
        if Skip is not None:
            grad += grad_out * skip
        store_tokens(GradV, grad.T, batch, start, head, column)
    place, in_state = state_tile(sequence, values, keys, KEY_DIM, VALUE_DIM, KEY_MAJOR)
    tl.store(GradInitial + place, grad_state, in_state)


@triton.jit
def _times_state(Tokens, batch, start, head, States, index, k, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr):
    """Tokens x values, times a chunk's values x keys."""
    acc = tl.zeros(k.shape, tl.float32)
    for column in range(0, VALUE_DIM, BLOCK_V):
        tokens, state = load_tokens(Tokens, batch, start, head, column), load_tokens(States, index, column, 0, 0)
        acc += dot(split(tokens, k.dtype), split(state, k.dtype))
    return acc


@triton.jit
def _through_norm(grad, x, inverse):
    """From the gradient of `x * inverse` to that of `x`."""
    along = tl.sum(grad * x, 1) * inverse * inverse
    return (grad - x * along[:, None]) * inverse[:, None]


@triton.jit(do_not_specialize=["length", "gate_batch", "beta_batch"])
def scan_gradients(
    Q, K, Updates, GradOut, GradV, States, GradStates, GradQ, GradK,
    Gate, Beta, Rate, GateBias, FactorValues, GradDecay, GradWeight, GradSkip,
    gate_batch, gate_token, gate_head, beta_batch, beta_token, beta_head, length, scale, eps, low, high,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr,
    NORMALIZE: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """`GradQ` and `GradK` are for each value head. `GradWeight` is beta's, or the time step's as a write's weight."""
    DTYPE: tl.constexpr = GradQ.dtype
    program, chunks = tl.program_id(0), tl.cdiv(length, CHUNK)
    head, chunk, batch = program % HEADS, program // HEADS % chunks, program // HEADS // chunks
    index, start, tokens = (batch * HEADS + head) * chunks + chunk, chunk * CHUNK, tl.arange(0, CHUNK)
    rows, is_earlier = start + tokens, tokens[:, None] > tokens[None, :]
    is_real, scalars = rows < length, (batch.to(tl.int64) * length + rows) * HEADS + head
    gate = load_scalars(Gate, batch, rows, head, gate_batch, gate_token, gate_head, length)
    log_decay, weight = gates(gate, Rate, GateBias, head, low, high, SOFTPLUS)
    if Beta is not None:
        weight = load_scalars(Beta, batch, rows, head, beta_batch, beta_token, beta_head, length)

    grad_scores, grad_lower = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    grad_skip, carried = tl.zeros((CHUNK,), tl.float32), tl.zeros((BLOCK_V,), tl.float32)
    for column in range(0, VALUE_DIM, BLOCK_V):
        update = load_tokens(Updates, batch, start, head, column)
        grad_out = load_tokens(GradOut, batch, start, head, column)
        updates = transposed(split(update, DTYPE))
        grad_scores += dot(split(grad_out, DTYPE), updates)
        if Beta is not None:
            grad_lower += dot(split(load_tokens(GradV, batch, start, head, column), DTYPE), updates)
        else:
            grad_skip += tl.sum(grad_out.to(tl.float32) * update, 1)
        state = load_tokens(States, index, column, 0, 0).to(tl.float32)
        carried += tl.sum(state * load_tokens(GradStates, index, column, 0, 0), 1)
    if Beta is None:
        tl.store(GradSkip + scalars, grad_skip, is_real)
    carried = tl.sum(carried) * chunk_decay(FactorValues, index, CHUNK)

    q = load_tokens(Q, batch, start, head // GROUP, 0).to(DTYPE)
    k = load_tokens(K, batch, start, head // GROUP, 0).to(DTYPE)
    q_scale, k_scale, similarities = scales(q, k, eps, NORMALIZE)
    since_start, until_end, between = decays(tl.where(is_real, log_decay, 0), CHUNK)
    w_scale = (weight * k_scale)[None, :]

    # A token's log decay is in every pair of tokens that lies across it. `pairs` holds each pair's gradient.
    grad_scores *= between * scale
    pairs = grad_scores * q_scale[:, None] * dot((q,), (k.T,))
    q_by_w, w_by_q = (grad_scores * w_scale).to(DTYPE), (grad_scores * q_scale[:, None]).to(DTYPE)
    if Beta is not None:
        grad_lower = tl.where(is_earlier, -grad_lower * between, 0)
        pairs += grad_lower * k_scale[:, None] * similarities
        k_by_w, w_by_k = (grad_lower * w_scale).to(DTYPE), (grad_lower * k_scale[:, None]).to(DTYPE)
    grad_weight = tl.sum(pairs, 0) * k_scale
    grad_decay = tl.sum(tl.where(is_earlier, tl.cumsum(pairs * w_scale, 0, reverse=True), 0), 1) + carried

    grad_q = _times_state(GradOut, batch, start, head, States, index, k, VALUE_DIM, BLOCK_V)
    grad_q *= (since_start * scale)[:, None]
    reads = tl.sum(grad_q * q, 1) * q_scale
    grad_q += dot((q_by_w,), (k,))
    store_tokens(GradQ, _through_norm(grad_q, q, q_scale) if NORMALIZE else grad_q, batch, start, head, 0)

    grad_k = _times_state(Updates, batch, start, head, GradStates, index, k, VALUE_DIM, BLOCK_V)
    grad_k *= until_end[:, None]
    written = tl.sum(grad_k * k, 1) * k_scale
    grad_k += dot((w_by_q.T,), (q,))
    if Beta is not None:
        grad_k += dot((w_by_k.T,), (k,))
    tl.store(GradWeight + scalars, grad_weight + written, is_real)
    grad_k *= weight[:, None]
    if Beta is not None:
        recalled = _times_state(GradV, batch, start, head, States, index, k, VALUE_DIM, BLOCK_V)
        recalled *= -since_start[:, None]
        reads += tl.sum(recalled * k, 1) * k_scale
        grad_k += recalled + dot((k_by_w,), (k,))
    store_tokens(GradK, _through_norm(grad_k, k, k_scale) if NORMALIZE else grad_k, batch, start, head, 0)
    grad_decay += tl.sum(tl.where(is_earlier, (written * weight)[None, :], reads[None, :]), 1)
    tl.store(GradDecay + scalars, grad_decay, is_real)
