"""Each finding fires on its fault, and stays silent on the healthy twin."""

import ast

import pytest
from made_up import TRACES, bf16, codes, findings, fp32, judged, mm, op, recorded
from pytest import approx

from ceiling_scout.analysis.rule import all_rules
from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.hardware.roofs import estimated_roofs
from ceiling_scout.schema.calls import Tensor
from ceiling_scout.schema.workload import Collective

HEADS = bf16(8, 16, 2048, 64)
INDEX = bf16(65536, 768)


def test_every_code_of_the_contract_has_a_rule():
    assert {rule.code for rule in all_rules()} == {
        "unaligned-gemm", "fp32-matmul", "nchw-layout", "launch-bound", "host-sync", "input-bound", "recompile",
        "pageable-copy", "unfused-optimizer", "written-out-attention", "slow-attention-backend", "fusible-chain",
        "wave-quantization", "sparse-weights", "exposed-collective", "straggler", "padding", "weight-cast",
        "scan-fallback",
    }  # fmt: skip


def test_every_fix_has_code_to_paste():
    reports = [recorded(path.name.removesuffix(".json.gz")) for path in TRACES.glob("*.gz")]
    for fix in {each.fix for each in (*all_rules(), *(finding for report in reports for finding in report.findings))}:
        _, code = fix.split("\n", 1)
        assert code.startswith("ceiling-scout ") or ast.parse(code).body


def test_alignment_is_of_the_rows_in_memory():
    assert findings(judged(mm(4096, 4096, 4095, 1126)), "unaligned-gemm")[0].title == "Pad 4095 to 4096"
    assert "unaligned-gemm" not in codes(judged(mm(4095, 4096, 4096, 1126)))
    columns = Tensor((4095, 4096), "bfloat16", (1, 4095))
    assert "unaligned-gemm" in codes(judged(op("mm", (columns, bf16(4096, 4096)), 1126)))


def test_the_padding_to_paste_cannot_shrink_a_vocabulary():
    (finding,) = findings(judged(mm(65536, 197, 4096, 1126)), "unaligned-gemm")
    assert finding.title == "Pad 197 to 208"
    assert finding.fix.endswith("resize_token_embeddings(pad_to_multiple_of=64)")


@pytest.mark.parametrize(
    ("x", "parent", "found"),
    [
        (bf16(8, 64, 56, 56), "aten::conv2d", True),
        (bf16(8, 64, 1, 3000), "aten::conv1d", False),
        (bf16(8, 64, 3000), "ConvolutionBackward0", False),
        (None, "aten::conv2d", True),
        (None, "aten::conv1d", False),
    ],
)
def test_channels_last_is_not_advised_for_sequences(x, parent, found):
    report = judged(op("cudnn_convolution", x and (x,), 100, kernel="nchwToNhwcKernel", parents=(parent,)))
    assert ("nchw-layout" in codes(report)) == found


def test_an_odd_size_that_costs_nothing_is_no_finding():
    assert judged(mm(4096, 4096, 4095, 195)).findings == []


@pytest.mark.parametrize(
    ("kernel", "code"),
    [
        ("cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1", "unaligned-gemm"),
        ("ampere_sgemm_128x64_nn", "fp32-matmul"),
    ],
)
def test_with_no_shapes_the_kernels_name_tells(kernel, code):
    report = judged(op("mm", None, 1000, kernel=kernel))
    assert (codes(report), report.ops[0].verdict) == ({code}, "use-library")


@pytest.mark.parametrize(("gpu", "fix"), [("A100", "matmul_precision"), ("V100", "autocast"), ("RTX4090", "autocast")])
def test_the_fix_for_fp32_suits_the_card(gpu, fix):
    report = judged(mm(4096, 4096, 4096, 11000, fp32), roofs=estimated_roofs(named_gpu(gpu)))
    assert fix in findings(report, "fp32-matmul")[0].fix


def test_fp32_bound_by_memory_gains_nothing_from_tf32():
    assert judged(mm(1, 16384, 16384, 390, fp32)).findings == []


def upload(us, memory, **fields):
    name = f"Memcpy HtoD ({memory} -> Device)"
    return op("copy_", (INDEX, INDEX), us, kernel=name, kind="memcpy", bytes=100_663_296, **fields)


def test_a_pinned_copy_that_fills_the_step_is_input_bound():
    report = judged(upload(2000, "Pinned"), mm(65536, 1024, 768, 150))
    assert [(finding.code, finding.saves_us) for finding in report.findings] == [("input-bound", approx(150))]
    assert (report.ops[0].roof, report.ops[0].verdict) == ("host link", "at-ceiling")


def test_a_copy_hidden_behind_compute_costs_nothing():
    assert judged(mm(16384, 16384, 16384, 12000), upload(11000, "Pageable", at=100, stream=9)).findings == []


def all_reduce(us, at):
    return op("all_reduce", None, us, kernel="ncclDevKernel_AllReduce", collective=Collective("all_reduce"), at=at)


def test_only_the_exposed_part_of_a_collective_is_saved():
    assert judged(mm(8192, 8192, 8192, 1500), all_reduce(1000, at=200)).findings == []
    (finding,) = judged(mm(8192, 8192, 8192, 1500), all_reduce(1000, at=1100)).findings
    assert (finding.code, finding.saves_us) == ("exposed-collective", approx(600))


def test_a_collective_cannot_hide_behind_more_compute_than_there_is():
    assert judged(mm(8192, 8192, 8192, 1500), all_reduce(9000, at=1500)).findings[0].saves_us == approx(1500)


@pytest.mark.parametrize(
    ("kernel", "blocks"), [("cutlass_gemm", 144), ("nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 132)]
)
def test_tiles_that_spill_into_a_second_wave(kernel, blocks):
    report = judged(mm(1536, 3072, 8192, 190, kernel=kernel, blocks=blocks))
    (finding,) = report.findings
    assert (finding.code, finding.verdict, report.ops[0].verdict) == ("wave-quantization", *["tune-cutlass"] * 2)
    assert "144 tiles for 132 SMs" in finding.why
    assert judged(mm(1408, 3072, 8192, 190, kernel=kernel, blocks=132)).findings == []


def optimizer_step(*names, parents=()):
    return judged(*(op(name, None, 100, phase="optimizer", parents=parents) for name in names))


def test_optimizers_are_told_apart():
    adam = ("_foreach_lerp_", "_foreach_mul_", "_foreach_addcmul_", "_foreach_sqrt", "_foreach_addcdiv_")
    assert "optim.Adam(" in optimizer_step(*adam, parents=("Optimizer.step#Adam.step",)).findings[0].fix
    assert "optim.SGD(" in optimizer_step("mul_", "add_", "add_").findings[0].fix
    assert "compile" in optimizer_step("mul_", "addcmul_", "sqrt", "addcdiv_").findings[0].fix
    assert optimizer_step(*adam, parents=("Optimizer.step#Shampoo.step",)).findings == []
    assert optimizer_step("_foreach_add_", "_fused_adamw_").findings == []
    assert optimizer_step("_foreach_add_").findings == []


def test_an_older_attention_backend_is_named_only_where_a_newer_one_leads():
    def flash():
        return op("_scaled_dot_product_flash_attention", (HEADS, HEADS, HEADS, 0.0, True), 900)

    assert findings(judged(flash()), "slow-attention-backend")[0].saves_us == approx(300)
    assert judged(flash(), roofs=estimated_roofs(named_gpu("A100"))).findings == []


@pytest.mark.parametrize(("gpu", "first"), [("H100", "CUDNN"), ("A100", "FLASH")])
def test_the_backend_put_first_suits_the_card(gpu, first):
    efficient = op("_scaled_dot_product_efficient_attention", (HEADS, HEADS, HEADS, None, False, 0.0, True), 3000)
    (finding,) = judged(efficient, roofs=estimated_roofs(named_gpu(gpu))).findings
    assert f"[B.{first}_ATTENTION" in finding.fix and "B.MATH]" in finding.fix


def test_a_mask_in_eager_code_gets_advice_on_padding():
    masked = op("scaled_dot_product_attention", (HEADS, HEADS, HEADS, bf16(8, 1, 2048, 2048), 0.0, False), 700)
    assert "padded" in findings(judged(masked), "slow-attention-backend")[0].fix


def test_a_saving_under_one_percent_of_the_step_is_no_finding():
    assert judged(mm(512, 512, 4095, 100), *(mm(8192, 8192, 8192, 1500) for _ in range(10))).findings == []


@pytest.mark.parametrize(
    ("trace", "code", "remedy"),
    [
        ("gpt2_odd_vocab", "unaligned-gemm", "padded-gemm"),
        ("vit_fp32", "fp32-matmul", "tf32"),
        ("resnet50_nchw", "nchw-layout", "channels-last"),
        ("mobilenetv3_batch1", "launch-bound", "cuda-graph"),
        ("llama_foreach_adamw", "unfused-optimizer", "fused-optimizer"),
        ("bert_written_out_attention", "written-out-attention", "library-attention"),
        ("llama_prefill_compiled", "slow-attention-backend", "no-needless-mask"),
        ("llama_train", "fusible-chain", "fused-loss"),
        ("search_pageable_copy", "pageable-copy", None),
    ],
)
def test_a_finding_says_when_optimize_has_its_fix(trace, code, remedy):
    finding = findings(recorded(trace), code)[0]
    assert finding.remedy == remedy
    assert ("`optimize` applies" in finding.fix) == (remedy is not None)


def test_no_remedy_is_promised_past_its_limits():
    assert findings(judged(mm(65536, 101, 4096, 1126)), "unaligned-gemm")[0].remedy is None


def test_no_advice_drops_a_mask():
    def report(mask):
        return judged(op("scaled_dot_product_attention", (HEADS, HEADS, HEADS, mask, 0.0, False), 700))

    (finding,) = report(bf16(8, 1, 2048, 2048)).findings
    assert finding.fix.startswith("Keep the mask") and "mask[b, 0, i, j]" in finding.fix
    assert report(bf16(1, 16, 2048, 2048)).findings == []
