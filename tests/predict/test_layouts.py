import json
import runpy
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.hardware.links import Links
from ceiling_scout.predict.layout_traffic import Group, collective
from ceiling_scout.predict.layouts import search_layouts, share_gpus
from ceiling_scout.render.layouts import show_layouts
from ceiling_scout.render.screen import Screen
from ceiling_scout.schema.layouts import Layout, TrainingJob
from ceiling_scout.utils.errors import ScoutError

ROOT = Path(__file__).parents[2]
H100, A100, MI300X = map(named_gpu, ("H100", "A100", "MI300X"))
SHAPE = {"hidden": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "head_size": 128, "length": 4096}
LLAMA = TrainingJob(
    name="8B", parameters=8_030_261_248, active_parameters=8_030_261_248, vocabulary=128256, mlp_width=14336, **SHAPE
)
MIXTRAL = TrainingJob(
    name="8x7B", parameters=46_702_792_704, active_parameters=12_879_925_248, vocabulary=32000, mlp_width=28672,
    experts=8, experts_per_token=2, **SHAPE,
)  # fmt: skip


def changed(job, **fields):
    return msgspec.structs.replace(job, **fields)


def estimate(job, gpus=64, **fields):
    layout = Layout(**{"tensor": 1, "pipeline": 1, "data": 1} | fields)
    layout = changed(layout, data=gpus // (layout.tensor * layout.pipeline * layout.context))
    return search_layouts(job, [(H100, gpus)], only=layout.__eq__).leanest


@settings(max_examples=15)
@given(
    st.sampled_from([LLAMA, MIXTRAL]),
    st.lists(st.sampled_from([H100, A100, MI300X]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 3, 8, 12]),
    st.sampled_from([None, 24, 96]),
)
def test_what_is_ranked_fits_adds_up_and_beats_no_peak(job, kinds, each, batch):
    cluster = share_gpus(kinds, each * len(kinds))
    search = search_layouts(changed(job, batch=batch), cluster)
    assert [one.step_us for one in search.ranked] == pytest.approx(sorted(one.step_us for one in search.ranked))
    least_flops = 6 * (job.active_parameters - job.vocabulary * job.hidden) * search.job.batch * job.length
    for one in search.ranked:
        layout = one.layout
        replica = layout.tensor * layout.pipeline * layout.context
        assert replica * layout.data == each * len(kinds)
        dealt = sum(one.microbatches[gpu.name] * count // replica for gpu, count in cluster)
        assert dealt * layout.microbatch == search.job.batch
        assert one.state_bytes + one.activation_bytes < max(gpu.memory_bytes for gpu in kinds)
        assert one.step_us == pytest.approx(one.compute_us + one.bubble_us + one.inside_node_us + one.between_nodes_us)
        assert one.step_us > least_flops / sum(gpu.tflops["bf16"] * count for gpu, count in cluster) / 1e6
    show_layouts(Screen(), search)


def test_one_gpu_holds_sixteen_bytes_a_parameter_and_says_nothing_fits(capsys):
    search = search_layouts(LLAMA, [(H100, 1)])
    assert search.leanest.state_bytes == 16 * LLAMA.parameters
    assert search.leanest.bubble_us == search.leanest.inside_node_us == search.leanest.between_nodes_us == 0
    show_layouts(Screen(), search)
    assert not search.ranked
    assert "none of" in capsys.readouterr().out


def test_one_node_uses_no_network():
    assert {one.between_nodes_us for one in search_layouts(LLAMA, [(H100, 8)]).ranked} == {0}


def test_tensor_parallelism_past_a_node_pays_the_network():
    inside, across = (estimate(LLAMA, 16, tensor=ways, sequence_parallel=True) for ways in (8, 16))
    assert across.between_nodes_us > 5 * inside.between_nodes_us
    assert across.step_us > 1.2 * inside.step_us


def test_interleaving_shrinks_the_bubble_and_costs_traffic_and_memory():
    plain, interleaved = (estimate(changed(LLAMA, batch=32), 8, pipeline=8, chunks=chunks) for chunks in (1, 2))
    busy_us = interleaved.step_us - interleaved.bubble_us
    assert interleaved.bubble_us / busy_us == pytest.approx(7 / 64, rel=0.01)
    assert interleaved.inside_node_us == pytest.approx(2 * plain.inside_node_us)
    assert interleaved.activation_bytes / plain.activation_bytes == pytest.approx(1 + 7 / 16)


def test_recomputing_trades_time_for_memory():
    kept, redone = (estimate(LLAMA, recompute=recompute) for recompute in ("selective", "full"))
    assert 1.2 < redone.compute_us / kept.compute_us < 1.4
    assert redone.activation_bytes < kept.activation_bytes / 4


def test_sequence_parallelism_saves_memory_for_the_same_traffic():
    without, split = (estimate(LLAMA, 8, tensor=8, sequence_parallel=flag) for flag in (False, True))
    assert split.activation_bytes < 0.6 * without.activation_bytes
    assert split.inside_node_us == without.inside_node_us


def test_expert_parallelism_shares_out_the_experts():
    whole, shared = (estimate(changed(MIXTRAL, shard_optimizer=False), 8, expert=ways) for ways in (1, 8))
    experts = 32 * 8 * 3 * 4096 * 14336
    assert whole.state_bytes - shared.state_bytes == pytest.approx(16 * experts * 7 / 8)


def test_one_very_long_sequence_needs_context_parallelism():
    ranked = search_layouts(changed(LLAMA, length=2**20, batch=1), [(H100, 64)]).ranked
    assert ranked[0].layout.context > 1


def test_mixed_vendors_share_the_batch_by_speed_and_land_between_the_two():
    job = changed(LLAMA, batch=1024)
    mixed = search_layouts(job, share_gpus([A100, MI300X], 16))
    slow, fast = (search_layouts(job, [(gpu, 16)]).ranked[0] for gpu in (A100, MI300X))
    best = mixed.ranked[0]
    assert best.microbatches["MI300X"] > 3 * best.microbatches["A100"]
    assert fast.step_us < best.step_us < slow.step_us
    assert "RCCL" in mixed.notes[0]


def test_a_slower_network_slows_the_step():
    usual, slow = (search_layouts(LLAMA, [(H100, 32)], network_gb_per_s=rate).ranked[0] for rate in (None, 1))
    assert slow.step_us > 1.1 * usual.step_us


@pytest.mark.parametrize(("group", "local"), [(Group(8, 1), 8), (Group(16, 1), 8), (Group(8, 2), 4), (Group(4, 8), 1)])
def test_members_on_one_node(group, local):
    assert group.on_one_node(8, 64) == local


def test_an_all_reduce_sends_only_its_shard_between_nodes():
    traffic = collective("all_reduce", 8e9, 16, 8, Links(8, 100, 10, 1))
    assert traffic == pytest.approx((14e9 / 80e3 + 14, 1e9 / 8e3 + 10))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: share_gpus([H100, A100], 7), "evenly"),
        (lambda: share_gpus([H100], 0), "takes 1 to"),
        (lambda: search_layouts(changed(LLAMA, batch=3), [(H100, 37)]), "Try a batch of 37"),
        (lambda: search_layouts(changed(LLAMA, dtype="fp8"), [(A100, 8)]), "No fp8 rate"),
        (lambda: search_layouts(LLAMA, [(H100, 8)], network_gb_per_s=float("nan")), "positive"),
    ],
)
def test_bad_requests_get_a_message(attempt, message):
    with pytest.raises(ScoutError, match=message):
        attempt()


def test_the_published_errors_are_todays():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "layouts.py"))
    saved = json.loads((ROOT / "benchmarks" / "results" / "layouts.json").read_text())
    today = msgspec.to_builtins({"rows": [benchmark["compare"](row) for row in benchmark["TABLE_1"]]})
    assert benchmark["markdown"](today) == benchmark["markdown"](saved)
    assert benchmark["markdown"](saved) in (ROOT / "docs" / "speed.md").read_text()


def test_each_zero_stage_shards_more_and_only_the_last_gathers_weights_twice():
    first, second, third = (estimate(LLAMA, 64, zero=zero) for zero in (1, 2, 3))
    assert first.state_bytes == pytest.approx((4 + 12 / 64) * LLAMA.parameters)
    assert (2 + 14 / 64) * LLAMA.parameters < second.state_bytes < first.state_bytes
    assert 16 / 64 * LLAMA.parameters < third.state_bytes < LLAMA.parameters * 1.5
    slow = [
        search_layouts(LLAMA, [(H100, 64)], network_gb_per_s=0.01, only=each.layout.__eq__).leanest.between_nodes_us
        for each in (second, third)
    ]
    assert slow[1] / slow[0] == pytest.approx(4 * 3 / (4 + 1), rel=0.01)  # four microbatches


@pytest.mark.parametrize("length", [2048, 4096, 8192])
def test_an_8b_model_on_one_node_needs_only_sharded_data_parallelism(length):
    assert search_layouts(changed(LLAMA, length=length), [(H100, 8)]).ranked[0].layout.is_data_parallel_only
