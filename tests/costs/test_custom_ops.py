from ceiling_scout.costs import count
from ceiling_scout.schema.calls import Call, Tensor


def bf16(*shape):
    return Tensor(shape, "bfloat16")


def test_a_gated_pair_reads_two_weights_and_writes_one_result():
    args = (bf16(1, 64), (bf16(256, 64),) * 2, None, "rms", bf16(64), None, 1e-6, "silu", True, None)
    cost = count(Call("ceiling_scout::matrix_vector", args))
    assert (cost.flops, cost.bytes) == (2 * 512 * 64, 2 * (64 + 512 * 64 + 64 + 256))


def test_attention_is_counted_only_where_no_mask_hides_keys():
    q, keys = bf16(1, 8, 1, 64), bf16(1, 2, 100, 64)
    assert count(Call("ceiling_scout::decode_attention", (q, keys, keys, None, 0.1))).flops == 4 * 8 * 100 * 64
    assert count(Call("ceiling_scout::decode_attention", (q, keys, keys, Tensor((1, 1, 1, 100), "bool"), 0.1))) is None


LOGITS, TARGET, SCALAR = Tensor((8, 100), "bfloat16"), Tensor((8,), "int64"), Tensor((), "float32")


def cost(op, *args):
    return count(Call(f"ceiling_scout::{op}", args))


def test_softmax_moves_what_torchs_does():
    assert cost("softmax", LOGITS, False) == count(Call("aten::softmax", (LOGITS, -1)))
    assert cost("softmax_backward", LOGITS, LOGITS, False).bytes == 3 * 1600


def test_the_gradient_of_cross_entropy_is_written_by_whichever_op_forms_it():
    for early in (False, True):
        forward = cost("cross_entropy", LOGITS, TARGET, -100, 0.0, "mean", early)
        backward = cost("cross_entropy_backward", LOGITS, SCALAR, LOGITS, TARGET, SCALAR, None, -100, 0.0, early)
        assert (forward.written_bytes, backward.written_bytes) == ((1604, 0) if early else (4, 1600))


def test_linear_cross_entropy_has_a_product_for_the_logits_and_each_matrix_gradient():
    x, weight = Tensor((8, 16), "bfloat16"), Tensor((100, 16), "bfloat16")
    for wanted, products in (((False, False, False), 1), ((True, False, True), 2), ((True, True, False), 3)):
        found = cost("linear_cross_entropy", x, weight, None, TARGET, -100, 0.0, "mean", None, wanted)
        assert found.flops == products * 2 * 8 * 100 * 16


def test_packed_attention_is_counted_as_equal_sequences():
    x, starts = bf16(4 * 128, 8, 64), Tensor((5,), "int32")
    whole = 4 * 4 * 8 * 128 * 128 * 64
    windows = [(-1, -1), (-1, 0), (16, 16)]
    costs = [cost("varlen_attention", x, x, x, starts, 128, *window, 0.0, 0.1) for window in windows]
    assert [each and each.flops for each in costs] == [whole, whole // 2, None]
    assert cost("varlen_attention_backward", *[x] * 5, None, None, starts, 128, -1, -1, 0.0, 0.1).flops == 2.5 * whole


def test_adapters_count_as_the_gemms_that_they_stand_for():
    def matrices(*shapes):
        return tuple(Tensor(shape, "bfloat16") for shape in shapes)

    def flops(op, *args):
        return count(Call(f"ceiling_scout::{op}", args)).flops // (2 * 10)

    x, hidden = matrices((10, 64), (10, 256))
    weights, downs = matrices((256, 64), (256, 64), (64, 256)), matrices((8, 64), (8, 64), (8, 256))
    ups, frozen, adapter = matrices((256, 8), (256, 8), (64, 8)), 256 * 64, 8 * (64 + 256)
    assert flops("lora", x, weights[:2], (), downs[:2], ups[:2]) == 2 * (frozen + adapter)
    last = flops("lora_gated_last", hidden, weights[2], (), None, ups[2])
    assert flops("lora_gated", x, weights, (), downs, ups) + last == 3 * (frozen + adapter)
    assert (
        flops("lora_gated_backward", x, True, x, (hidden,) * 2, None, weights, downs, ups) == 3 * frozen + 6 * adapter
    )
    assert flops("weight_gradient", hidden, x) == frozen
