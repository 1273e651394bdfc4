"""What the scan's kernels share: each token's gates, a chunk's decays, and loads of tiles."""

import triton
import triton.language as tl

# A chunk's row of `Factors` holds these vectors, one value a token. G is the log decay since the chunk began.
QUERY = tl.constexpr(0)  # query scale * exp(G)
WRITE = tl.constexpr(1)  # key scale * the decay up to the chunk's end
READ = tl.constexpr(2)  # beta * key scale * exp(G)
BETA = tl.constexpr(3)
DECAY = tl.constexpr(4)  # exp(G)
NUM_FACTORS = tl.constexpr(5)


@triton.jit
def dot(a, b, acc=None):
    """In the dtype of `b`, and never in TF32."""
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee" if b.dtype == tl.float32 else None)


@triton.jit
def load_rows(Values, rows, stride, length, columns, WIDTH: tl.constexpr):
    mask = (rows < length)[:, None] & (columns < WIDTH)[None, :]
    return tl.load(Values + rows.to(tl.int64)[:, None] * stride + columns[None, :], mask, 0)


@triton.jit
def store_rows(Values, tile, rows, stride, length, columns, WIDTH: tl.constexpr):
    mask = (rows < length)[:, None] & (columns < WIDTH)[None, :]
    tl.store(Values + rows.to(tl.int64)[:, None] * stride + columns[None, :], tile.to(Values.dtype.element_ty), mask)


@triton.jit
def square(index, CHUNK: tl.constexpr):
    """The offsets of one in a stack of CHUNK x CHUNK matrices."""
    tokens = tl.arange(0, CHUNK)
    return index * CHUNK * CHUNK + tokens[:, None] * CHUNK + tokens[None, :]


@triton.jit
def factor(Factors, index, which, CHUNK: tl.constexpr):
    return Factors + (index * NUM_FACTORS + which) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def chunk_decay(Factors, index, CHUNK: tl.constexpr):
    return tl.load(Factors + (index * NUM_FACTORS + DECAY) * CHUNK + CHUNK - 1)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    sum_ = 1 + small
    rounded = sum_ - 1  # dividing by it undoes the sum's rounding, as log1p does
    return tl.where(x < 0, 0, x) + tl.where(rounded == 0, small, tl.log(sum_) * small / tl.maximum(rounded, 1e-30))


@triton.jit
def gates(gate, Rate, GateBias, head, low, high, SOFTPLUS: tl.constexpr):
    """The log decay, and the weight of the token's write: Mamba-2's time step, or else 1."""
    gate = gate.to(tl.float32)
    if Rate is not None:
        if GateBias is not None:
            gate += tl.load(GateBias + head).to(tl.float32)
        if SOFTPLUS:
            gate = _softplus(gate)
        weight = tl.where(gate < low, low, tl.where(gate > high, high, gate))
        gate = weight * tl.load(Rate + head).to(tl.float32)
    else:
        weight = tl.zeros_like(gate) + 1
    return gate, weight


@triton.jit
def inverse_norm(x, eps, AXIS: tl.constexpr):
    x = x.to(tl.float32)
    return 1 / tl.sqrt_rn(tl.sum(x * x, AXIS) + eps)


@triton.jit
def decays(log_decay, CHUNK: tl.constexpr):
    """From the chunk's start to each token, from each to its end, and from each earlier token (column) to each (row).

    The running sum is kept as two floats, since the difference of two large sums would lose its low bits.
    """
    tokens = tl.arange(0, CHUNK)
    wide = log_decay.to(tl.float64)
    total = tl.cumsum(wide, 0)
    high = total.to(tl.float32)
    low = (total - high.to(tl.float64)).to(tl.float32)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.exp(tl.where(tokens[:, None] >= tokens[None, :], between, -float("inf")))
    return tl.exp(high), tl.exp((tl.sum(wide, 0) - total).to(tl.float32)), between


@triton.jit
def state_tile(sequence, values, keys, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_MAJOR: tl.constexpr):
    """The offsets and mask of values x keys, in one of a stack of dense states."""
    within = values[:, None] * KEY_DIM + keys[None, :] if KEY_MAJOR else values[:, None] + keys[None, :] * VALUE_DIM
    return sequence * KEY_DIM * VALUE_DIM + within, (values < VALUE_DIM)[:, None] & (keys < KEY_DIM)[None, :]
