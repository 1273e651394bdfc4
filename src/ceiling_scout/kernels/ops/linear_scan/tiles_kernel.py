"""What the scan's kernels share: each token's gates, a chunk's decays, tiles by TMA, and MMAs as exact as float32.

Eager runs a scan in float32 whatever its inputs, and returns the state so. To match that on the tensor cores, a
float32 operand is split into three bfloat16 terms. The inputs are one term, so most GEMMs take three MMAs.
"""

import triton
import triton.language as tl

# A chunk's row of `Factors` holds these vectors, one value a token. G is the log decay since the chunk began.
QUERY = tl.constexpr(0)  # query scale * exp(G)
WRITE = tl.constexpr(1)  # the write's weight * key scale * the decay up to the chunk's end
READ = tl.constexpr(2)  # key scale * exp(G)
DECAY = tl.constexpr(3)  # exp(G)
NUM_FACTORS = tl.constexpr(4)


@triton.jit
def split(x, DTYPE: tl.constexpr, TERMS: tl.constexpr = 3):
    """Tiles of that dtype whose sum is x, the largest first."""
    terms = (x.to(DTYPE),)
    if x.dtype != DTYPE and not DTYPE.is_fp32():
        for _ in tl.static_range(1, TERMS):
            x -= terms[len(terms) - 1].to(x.dtype)
            terms += (x.to(DTYPE),)
    return terms


@triton.jit
def transposed(terms):
    result = ()
    for index in tl.static_range(len(terms)):
        result += (terms[index].T,)
    return result


@triton.jit
def dot(a, b):
    """Of two split tiles, and never in TF32. Tensor cores truncate as they add, so the small terms go first."""
    ORDERS: tl.constexpr = len(a) if len(a) > len(b) else len(b)
    acc = None
    for order in tl.static_range(ORDERS - 1, -1, -1):
        for left in tl.static_range(order + 1):
            if left < len(a) and order - left < len(b):
                acc = tl.dot(
                    a[left], b[order - left], acc, input_precision="ieee" if a[0].dtype == tl.float32 else None
                )
    return acc


@triton.jit
def store_square(Squares, index, square, TERMS: tl.constexpr):
    terms = split(square, Squares.dtype, TERMS)
    for term in tl.static_range(TERMS):
        Squares.store([(index * TERMS + term) * square.shape[0], 0], terms[term])


@triton.jit
def load_square(Squares, index, CHUNK: tl.constexpr, TERMS: tl.constexpr):
    terms = ()
    for term in tl.static_range(TERMS):
        terms += (Squares.load([(index * TERMS + term) * CHUNK, 0]),)
    return terms


@triton.jit
def load_tokens(Tiles, batch, start, head, column):
    """Through a descriptor of (batch, length, heads, dim). Past the ends it reads zeros."""
    tile = Tiles.load([batch, start, head, column])
    return tile.reshape(tile.shape[1], tile.shape[3])


@triton.jit
def store_tokens(Tiles, tile, batch, start, head, column):
    Tiles.store([batch, start, head, column], tile.to(Tiles.dtype).reshape(1, tile.shape[0], 1, tile.shape[1]))


@triton.jit
def load_factor(Factors, index, which):
    return Factors.load([index * NUM_FACTORS + which, 0])


@triton.jit
def factor(FactorValues, index, which, CHUNK: tl.constexpr):
    return FactorValues + (index.to(tl.int64) * NUM_FACTORS + which) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def chunk_decay(FactorValues, index, CHUNK: tl.constexpr):
    return tl.load(FactorValues + (index.to(tl.int64) * NUM_FACTORS + DECAY) * CHUNK + CHUNK - 1)


@triton.jit
def load_scalars(Values, batch, rows, head, batch_stride, token_stride, head_stride, length):
    place = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + rows.to(tl.int64) * token_stride
    return tl.load(Values + place, rows < length, 0).to(tl.float32)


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
def _inverse_norms(products, eps):
    """Of each row of a tile, from its product with its own transpose."""
    tokens = tl.arange(0, products.shape[0])
    return 1 / tl.sqrt(tl.sum(tl.where(tokens[:, None] == tokens[None, :], products, 0), 1) + eps)


@triton.jit
def scales(q, k, eps, NORMALIZE: tl.constexpr):
    """What takes each query and key to unit length, and the products of the keys."""
    similarities = dot((k,), (k.T,))
    if NORMALIZE:
        q_scale, k_scale = _inverse_norms(dot((q,), (q.T,)), eps), _inverse_norms(similarities, eps)
    else:
        q_scale = tl.full((q.shape[0],), 1, tl.float32)
        k_scale = q_scale
    return q_scale, k_scale, similarities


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
    return sequence.to(tl.int64) * KEY_DIM * VALUE_DIM + within, (values < VALUE_DIM)[:, None] & (keys < KEY_DIM)[
        None, :
    ]
