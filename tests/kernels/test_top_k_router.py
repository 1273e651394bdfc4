import pytest
import torch
from kernel_checks import DEVICE, DTYPES, random

from ceiling_scout.kernels.ops.top_k_router.op import top_k_router


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("softmax", "normalize"), [(True, True), (True, False), (False, True), (False, False)])
def test_matches_a_stable_sort(softmax, normalize, dtype):
    scores = (random(2, 3, 60) * 8).round().to(dtype) / 4  # with many ties
    values, indices = (scores.double().softmax(-1) if softmax else scores.double()).sort(descending=True, stable=True)
    values = values[..., :5] / (values[..., :5].sum(-1, keepdim=True) if normalize else 1)
    weights, choices = top_k_router(scores, 5, softmax, normalize, torch.float32)
    assert choices.equal(indices[..., :5])
    torch.testing.assert_close(weights, values.float())


def test_every_choice_is_an_expert_whatever_the_scores():
    scores = torch.tensor([[-torch.inf] * 3, [-1, torch.nan, torch.inf], [-2, -0.0, -1]], device=DEVICE)
    assert top_k_router(scores, 3, False, False, torch.float32)[1].tolist() == [[0, 1, 2], [1, 2, 0], [1, 2, 0]]
