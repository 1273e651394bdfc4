from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_checks import DEVICE, assert_close_as_eager, compiled_for_hopper, random
from rewriting import applies

from ceiling_scout import catalog
from ceiling_scout.kernels.ops.embedding import op


def by_torch(start, ids, grad, padding):
    table = torch.zeros_like(start, requires_grad=True)
    return start + torch.autograd.grad(F.embedding(ids, table, None if padding < 0 else padding), table, grad)[0]


@pytest.mark.parametrize(
    ("tokens", "classes", "width", "padding", "dtype"),
    [
        (1, 3, 1, -1, torch.float32),
        (70, 50, 37, 0, torch.float16),
        (128, 3, 130, 1, torch.float32),
        (64, 1, 8, -1, torch.float32),
        (1100, 1, 8, -1, torch.float32),
        pytest.param(16384, 2, 1100, -1, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(8191, 30000, 2048, 5, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(20000, 300, 64, 5, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_it_adds_what_torch_would(tokens, classes, width, padding, dtype):
    ids = torch.randint(classes, (tokens, 2), device=DEVICE)[:, 0]
    start, grad = random(classes, width, dtype=dtype), random(tokens, 2 * width, dtype=dtype)[:, ::2]
    found, again = (op.add_embedding_gradient(start.clone(), ids, grad, padding) for _ in range(2))
    exact = by_torch(start.double(), ids, grad.double(), padding)
    assert_close_as_eager(found, by_torch(start, ids, grad, padding), exact)
    assert torch.equal(found, again)


@pytest.mark.gpu
def test_a_table_of_over_2_to_the_31_values():
    total = torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, device=DEVICE)
    op.add_embedding_gradient(total, torch.tensor([2**21] * 40 + [2**21 - 1], device=DEVICE), total[:41] + 1, -1)
    assert total[-3:].sum(1).tolist() == [0, 1024, 40 * 1024]


@pytest.mark.parametrize(
    ("options", "is_ours"), [({}, True), ({"padding_idx": -2}, True), ({"scale_grad_by_freq": True}, False)]
)
def test_the_remedy(options, is_ours, monkeypatch):
    monkeypatch.setattr(catalog, "EMBEDDING", replace(catalog.EMBEDDING, min_rows=1))
    ids = torch.randint(6, (3, 9), device=DEVICE)

    def lookup(table):
        return F.embedding(ids, table, **options).mul_(2)

    assert applies("embedding-gradient", lookup, random(6, 24, dtype=torch.float32)) == is_ours


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU it is compiled and run")
def test_it_compiles_without_spills():
    kernels = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.embedding.op import _launch\n"
        "_launch(torch.zeros(9, 768), torch.zeros(40).long(), torch.zeros(40, 768), -1)"
    )
    assert [each["spilled_bytes"] for each in kernels] == [0] * 3 and "ld.global.v4" in kernels[1]["ptx"]
