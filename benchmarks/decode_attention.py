"""One token's attention with 32 query heads and 8 key heads, over a full or partly filled cache."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import Case, main
from kernel_checks import assert_close_as_eager, random

from ceiling_scout.kernels.ops.decode_attention.op import attend, reference


def repeated(q, keys, values, mask):
    """What transformers runs on a static cache."""
    keys, values = (each[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for each in (keys, values))
    return F.scaled_dot_product_attention(q, keys, values, mask)


def check(ours, q, *filled):
    exact = reference(q[:1].double(), *(each[:1].double() for each in filled), None)
    assert_close_as_eager(ours()[:1], reference(q, *filled, None)[:1], exact)


def cases():
    for batch, used, length, size in [
        (1, 200, 256, 64),
        (1, 600, 4096, 64),
        (1, 16384, 16384, 128),
        (16, 1500, 2048, 128),
        (32, 300, 1024, 64),
    ]:
        q = random(batch, 32, 1, size, dtype=torch.bfloat16)
        keys, values = (random(batch, 8, length, size, dtype=q.dtype) for _ in range(2))
        mask = (torch.arange(length, device=q.device) < used).expand(batch, 1, 1, length).contiguous()
        ours = partial(attend, q, keys, values, mask, q.shape[-1] ** -0.5)
        filled = [x[:, :, :used] for x in (keys, values)]
        yield Case(
            f"batch {batch}, {used} of {length} keys, size {size}",
            ours,
            {
                "masked, repeated keys": partial(repeated, q, keys, values, mask),
                "masked": partial(reference, q, keys, values, mask),
                "the filled part alone": partial(reference, q, *filled, None),
            },
            partial(check, ours, q, *filled),
            2 * q.nbytes + sum(each.nbytes for each in filled),
        )


if __name__ == "__main__":
    main("decode_attention", cases)
