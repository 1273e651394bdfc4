"""Every figure here is from a paper, a vendor's header or a model's config, never from our own output.

Not reproduced: FlashAttention's Figure 2, whose stated shape has 274.9 GFLOP in the forward alone; measured rates
(Boehm, Megatron, HetCCL); 3D-Flow, which is an NPU; FFM and the survey of graph vector search, which give no inputs;
and the peaks of the B200, H100 NVL and GB10, for want of a clock.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ceiling_scout.costs.quantized.elements import FORMATS
from ceiling_scout.hardware.limits import TENSOR_CLOCKS
from ceiling_scout.learn.deriving import derive


def worked(topic, **values):
    return {step.symbol: step.value for step in derive(topic, {name: str(each) for name, each in values.items()}).steps}


@pytest.mark.parametrize(
    ("model", "parameters", "kv"),
    [
        ("Llama-3.1-8B", 8_030_261_248, 131_072),
        ("Llama-3.1-70B", 70_553_706_496, 327_680),
        ("Mixtral-8x7B", 46_702_792_704, 131_072),
        ("DeepSeek-V3", 671_026_419_200, 70_272),
        ("Nemotron-H-8B", 8_100_852_736, 16_384),
        ("Minitron-8B", 8_271_699_968, 131_072),
    ],
)
def test_parameters_and_kv_bytes(model, parameters, kv):
    assert worked("parameters", model=model)["parameters"] == parameters
    assert worked("kv-cache", model=model)["kv"] == kv


def test_deepseek_without_its_routers_bias():
    assert worked("parameters", model="deepseek-v3", router_bias=0)["parameters"] == 671_026_404_352


def test_active_parameters_as_their_makers_round_them():
    assert round(worked("parameters", model="Mixtral-8x7B")["active"] / 1e9, 1) == 12.9
    assert worked("parameters", model="DeepSeek-V3")["active"] // 1e9 == 37


def test_opt_13b_kv_bytes():
    assert worked("kv-cache", layers=40, kv_heads=40)["kv"] == 819_200


def test_changing_sizes_turns_one_model_into_another():
    assert worked("parameters", model="llama-3.1-8b", hidden=8192, layers=80, heads=64, mlp_width=28672) == worked(
        "parameters", model="llama-3.1-70b"
    )


@pytest.mark.parametrize(
    ("hidden", "layers", "gpus", "batch", "tflops", "billions", "percent", "flops", "step"),
    [
        (2304, 24, 32, 512, 137, 1.7, 44, "1.547e+16", 3.53),
        (12288, 80, 1536, 2304, 148, 145.6, 47, "5.642e+18", 24.8),
        (25600, 128, 3072, 3072, 163, 1008.0, 52, "5.139e+19", 102.6),
    ],
)
def test_megatron_table_1(hidden, layers, gpus, batch, tflops, billions, percent, flops, step):
    ours = worked("training-flops", hidden=hidden, layers=layers, gpus=gpus, batch=batch, tflops=tflops)
    assert round(ours["parameters"] / 1e9, 1) == billions
    assert round(100 * ours["share"]) == percent
    assert f"{ours['flops']:.3e}" == flops
    assert ours["step"] == pytest.approx(step, rel=1e-3)


def test_pipeline_bubble():
    ours = worked("bubble", stages=8, chunks=2, microbatches=32)
    assert (f"{ours['bubble']:.2%}", f"{ours['of_total']:.2%}") == ("10.94%", "9.86%")


def test_activation_bytes_of_a_layer():
    ours = worked("activation-memory", length=2048, batch=1, hidden=12288, heads=96, tensor=8)
    kinds = ("plain", "split", "sequence", "selective", "all_three", "full")
    assert [ours[kind] for kind in kinds] == [2868903936, 578813952, 358612992, 327155712, 106954752, 50331648]


def test_stream_k_figures():
    problem = {"m": 384, "n": 384, "k": 128, "sms": 4, "tile_m": 128}
    square, narrow = worked("waves", **problem, tile_n=128), worked("waves", **problem, tile_n=64)
    assert (square["tiles"], square["efficiency"], square["split_k"], square["stream_k"]) == (9, 0.75, 0.9, 1)
    assert (narrow["tiles"], narrow["efficiency"]) == (18, 0.9)


def test_boehms_times_follow_from_his_rates():
    cublas, warp_tiles = (worked("matmul-ladder", size=4096, tflops=rate)["time"] for rate in (23.2496, 21.7793))
    assert round(cublas * 1e3, 2) == 5.91
    assert f"{cublas / warp_tiles:.1%}" == "93.7%"


def test_boehms_naive_kernel_is_at_our_ceiling_and_the_rest_under_theirs():
    ladder = derive("matmul-ladder", {"gpu": "RTX3090"}).table  # the same chip, with 35.6 TFLOP/s to his 38.7
    naive, *others = (reported / (ceiling * 38.7 / 35.6) for *_, ceiling, reported in ladder.rows)
    assert naive == pytest.approx(1, abs=0.1)
    assert max(others) < 1


def test_flash_attentions_figure_is_said_not_to_be_reproduced():
    derivation = derive("attention-traffic", {"length": "1024", "head_size": "64", "heads": "16", "batch": "64"})
    assert round(derivation.steps[0].value / 1e9, 1) == 274.9
    assert "cannot be reproduced" in derivation.follows[0]


def test_attention_traffic_has_the_papers_orders_of_growth():
    def traffic(**changes):
        ours = worked("attention-traffic", **{"length": 2**20, "head_size": 64, "sram_bytes": 2**16} | changes)
        return ours["written_out"], ours["tiled"]

    def growth(**changes):
        return [after / before for after, before in zip(traffic(**changes), traffic(), strict=True)]

    assert growth(length=2**21) == pytest.approx([4, 4], rel=1e-3)
    assert growth(head_size=128) == pytest.approx([1, 4], rel=1e-3)
    assert growth(sram_bytes=2**17) == pytest.approx([1, 0.5], rel=1e-3)


@pytest.mark.parametrize("topic", ["mixed-collective", "attention-on-chip"])
def test_figures_from_abstracts_are_said_not_to_be_reproduced(topic):
    assert "cannot be reproduced" in derive(topic, {}).follows[-1]


def test_ring_all_reduce():
    assert worked("all-reduce", message_bytes="1GiB", ranks=8)["sent"] == 1_879_048_192


@pytest.mark.parametrize(("name", "limits"), [("e4m3", (448, 2**-6, 2**-9)), ("e5m2", (57344, 2**-14, 2**-16))])
def test_fp8_ranges(name, limits):
    ours = worked("fp8", format=name)
    assert (ours["largest"], ours["least_normal"], ours["least"]) == limits


@given(st.sampled_from(["e4m3", "e5m2", "fp16"]), st.floats(-1, 1, width=32), st.integers(0, 26))
def test_rounding_agrees_with_torch(name, share, doublings):
    torch = pytest.importorskip("torch")
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "fp16": torch.float16}[name]
    value = torch.tensor(share * FORMATS[name].largest / 2**doublings, dtype=torch.float32)
    assert FORMATS[name].nearest(value.item()) == value.to(dtype).float().item()


def test_e2m1_has_eight_magnitudes():
    assert sorted({FORMATS["e2m1"].nearest(step / 16) for step in range(200)}) == [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_the_two_mx_rules():
    ours = worked("microscaling", amax=500)
    assert (ours["ocp_scale"], ours["ocp_amax"], ours["scale"]) == (1, 448, 2)


def test_nvfp4_scales():
    ours = worked("nvfp4", tensor_amax=448 * 6 * 2, amax=6 * 2 * 10, rows=130, columns=80)
    assert (ours["bits"], ours["tensor_scale"], ours["block_scale"], ours["scale_bytes"]) == (4.5, 2, 10, 256 * 8)


@pytest.mark.parametrize(("gpu", "blocks"), [("A100", 3), ("H100", 4), ("B200", 4), ("RTX5090", 2)])
def test_occupancy(gpu, blocks):
    assert worked("occupancy", gpu=gpu, threads=256, registers=32, shared_bytes="48KiB")["blocks"] == blocks


def test_registers_come_from_one_partition():
    # 65,536 registers would hold 17 warps of 3,840 if they were one pool.
    assert worked("occupancy", threads=32, registers=120, shared_bytes=0)["blocks"] == 16


@pytest.mark.parametrize("gpu", TENSOR_CLOCKS)
def test_peaks_follow_from_sms_and_clock(gpu):
    assert worked("peak", gpu=gpu)["agreement"] == pytest.approx(1, abs=0.013)
