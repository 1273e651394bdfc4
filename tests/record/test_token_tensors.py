import pytest
import torch

from ceiling_scout.record.script.token_tensors import through_numpy

BatchEncoding = pytest.importorskip("transformers").BatchEncoding


def outcome(convert, rows, *options):
    try:
        value = convert(BatchEncoding({"ids": [[1, 2]], "other": rows}), *options)["other"]
    except ValueError as error:
        return str(error)
    return type(value), getattr(value, "dtype", None), repr(value)


@pytest.mark.parametrize("options", [("pt",), ("pt", True), ("np",), ()])
@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2], [3, -100]],
        [[1, 2], [3]],
        [[1, 2.5]],
        [[True, False]],
        [[1, None]],
        [[1, "a"]],
        [[1, 2**63]],
        [[(0, 1), (1, 4)]],
        [[]],
        [],
        [1, 2],
    ],
    ids=str,
)
def test_results_and_messages_are_those_of_transformers(rows, options):
    plain = BatchEncoding.convert_to_tensors
    assert outcome(through_numpy(plain), rows, *options) == outcome(plain, rows, *options)


def test_tokens_reach_transformers_as_a_tensor():
    batch = through_numpy(lambda batch, *_: batch)(BatchEncoding({"ids": [[1, 2]]}), "pt")
    assert torch.equal(batch["ids"], torch.tensor([[1, 2]]))
