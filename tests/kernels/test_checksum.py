import pytest
import torch
from kernel_checks import DEVICE, compiled_for_hopper

from ceiling_scout.kernels.ops.checksum import op


def words(count):
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device=DEVICE)


def by_definition(tensor):
    """In Python's integers."""
    data = bytes(tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist())
    factors, total = op.random_factors(len(data), tensor.device).tolist(), 0
    for at in range(0, len(data), 4):
        word = int.from_bytes(data[at : at + 4].ljust(4, b"\0"), "little", signed=True)
        total += word * factors[at // 4 % op.BLOCK] * factors[op.BLOCK + at // 4 // op.BLOCK]
    return (total + 2**63) % 2**64 - 2**63


def test_the_kernel_and_the_reference_follow_the_definition(monkeypatch):
    monkeypatch.setattr(op, "REFERENCE_TILES", 3)
    span, half = op.BLOCK * op.TILES, torch.randn(9, 14, device=DEVICE).half()
    dense = [words(span + 4), words(0), words(1), words(op.BLOCK), words(span + 8)[1:], half, half[:2] > 0]
    others = [half.T, half[:, ::2], half.flatten()[1:5], half[0, :3], half[:1, 3], half[0, 0], half[:1].expand(4, 14)]
    tensors, reference, taken = [*dense, *others], op.reference, []
    expected = list(map(by_definition, tensors))
    assert [reference(each).item() for each in tensors] == expected
    monkeypatch.setattr(op, "reference", lambda tensor: taken.append(id(tensor)) or reference(tensor))
    assert op.Checksums()(tensors).tolist() == expected
    assert taken == list(map(id, others))


def test_changes_that_cancel_in_simpler_sums():
    mask = torch.zeros(4, op.BLOCK, dtype=torch.int32, device=DEVICE)
    places = [[], [(0, 1)], [(1, 0)], [(0, 0), (0, 3)], [(0, 1), (0, 2)], [(0, 0), (1, 1)], [(0, 1), (1, 0)]]
    tensors = [mask.clone() for _ in places]
    for tensor, signs in zip(tensors, places, strict=True):
        for place in signs:
            tensor[place] = -(2**31)
    assert len(set(op.Checksums()(tensors).tolist())) == len(tensors)


def test_the_table_is_kept_while_the_memory_stays(monkeypatch):
    checksums, tensor = op.Checksums(), words(64).view(8, 8)
    for view in (tensor, tensor.T, tensor[:4], tensor[4:], tensor):
        assert checksums([view]) == op.reference(view)
    monkeypatch.setattr(op, "_Launch", None)
    tensor += 1
    assert checksums([tensor.detach()]) == op.reference(tensor)


def test_freed_memory_is_not_read():
    checksums, tensor = op.Checksums(), words(64)[4:]
    assert checksums([tensor]) != 0
    tensor.untyped_storage().resize_(0)
    assert checksums([tensor]).tolist() == [0] and checksums([]).tolist() == []


@pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU it is compiled and run")
def test_it_compiles_to_wide_loads():
    [kernel] = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.checksum.op import Checksums\nChecksums()([torch.zeros(64), torch.zeros(3)])"
    )
    assert not kernel["spilled_bytes"] and kernel["registers"] <= 128
    assert kernel["ptx"].count("ld.global.v4.b32") >= op.BLOCK // (4 * 32 * op.NUM_WARPS)


@pytest.mark.gpu
def test_a_kept_table_does_not_wait_for_the_gpu():
    checksums, tensors = op.Checksums(), [words(4096), words(8).view(torch.int16)[:3]]
    before = checksums(tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        after = checksums(tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(before, after)


@pytest.mark.gpu
def test_a_tensor_of_over_two_billion_words():
    checksums, tensor = op.Checksums(), words(2**20).repeat(2**11 + 1)
    before = checksums([tensor, tensor[1:]])
    assert before.tolist() == [op.reference(tensor).item(), op.reference(tensor[1:]).item()]
    tensor[-1] ^= 1
    assert (checksums([tensor, tensor[1:]]) != before).all()


def test_recasting_compiles_with_wide_loads():
    (kernel,) = compiled_for_hopper(
        "from ceiling_scout.kernels.ops.checksum.recast import Recast\nRecast([torch.ones(64)], torch.bfloat16)"
    )
    assert kernel["spilled_bytes"] == 0 and "ld.global.b32" not in kernel["ptx"].partition("ld.global.v4")[2]
