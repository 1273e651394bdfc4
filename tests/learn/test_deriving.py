import json
import math
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ceiling_scout.analysis.rule import all_rules
from ceiling_scout.hardware.gpus import GPUS, Gpu
from ceiling_scout.learn.deriving import MEASURABLE, derive, read_assignments, topics
from ceiling_scout.learn.formula import evaluate
from ceiling_scout.learn.models import MODELS, Model
from ceiling_scout.learn.readings import find_reading, readings
from ceiling_scout.render.derivation import show_derivation
from ceiling_scout.render.screen import Screen
from ceiling_scout.schema.stored import to_json
from ceiling_scout.utils.errors import ScoutError


def texts_for(each):
    if each.kind in (Gpu, Model):
        return st.sampled_from([one.name for one in (GPUS if each.kind is Gpu else MODELS)])
    if get_origin(each.kind) is Literal:
        return st.sampled_from([str(choice) for choice in get_args(each.kind)])
    if each.kind is str:
        return st.text("0123456789,()-.", max_size=8)
    least, most = each.range
    if each.kind is int:
        return (st.integers(int(least), int(min(most, 300))) | st.integers(int(least), int(most))).map(str)
    return (st.floats(least, min(most, 1000)) | st.floats(least, most)).map(str)


def assert_formulas_give_their_values(derivation):
    values = {each.name: each.value for each in derivation.given}
    for step in derivation.steps:
        if step.formula:
            assert evaluate(step.formula, values) == pytest.approx(step.value, rel=1e-9), step.symbol
        values[step.symbol] = step.value


@pytest.mark.parametrize("name", topics())
def test_every_topic_works_with_no_values_and_has_a_reading(name):
    derivation = derive(name, {})
    assert_formulas_give_their_values(derivation)
    assert derivation.answer.formula
    assert derivation.follows
    assert derivation.readings


@pytest.mark.parametrize("name", topics())
@settings(max_examples=12)
@given(data=st.data())
def test_any_values_give_true_working_or_a_message(name, data):
    inputs = topics()[name].inputs
    names = data.draw(st.lists(st.sampled_from(list(inputs)), unique=True, max_size=4))
    try:
        derivation = derive(name, {each: data.draw(texts_for(inputs[each])) for each in names})
    except ScoutError:
        return
    assert_formulas_give_their_values(derivation)
    assert all(math.isfinite(step.value) and step.value >= 0 for step in derivation.steps)
    show_derivation(Screen(), derivation)


def test_the_working_shows_the_users_values():
    step = derive("bubble", {"stages": "16", "microbatches": "64", "chunks": "1"}).answer
    assert (step.formula, step.filled_in) == ("(stages - 1) / (chunks × microbatches)", "(16 - 1) / (1 × 64)")


@pytest.mark.parametrize(
    ("topic", "name", "text", "value"),
    [
        ("all-reduce", "message_bytes", "1GiB", 2**30),
        ("all-reduce", "message_bytes", "1.5 gb", 1_500_000_000),
        ("all-reduce", "message_bytes", "512B", 512),
        ("training-bytes", "parameters", "8.03B", 8_030_000_000),
        ("training-bytes", "parameters", "7e9", 7_000_000_000),
        ("tiling", "size", "4,096", 4096),
        ("tiling", "size", "8_192", 8192),
        ("amdahl", "share", "45%", 0.45),
        ("amdahl", "share", ".5", 0.5),
        ("roofline", "dtype", "FP8", "fp8"),
    ],
)
def test_values_as_people_type_them(topic, name, text, value):
    assert {each.name: each.value for each in derive(topic, {name: text}).given}[name] == value


@pytest.mark.parametrize(
    ("topic", "words", "message"),
    [
        ("rofline", [], "Did you mean roofline"),
        ("occupancy", ["thread=5"], "Did you mean threads"),
        ("occupancy", ["threads=2048"], "1 to 1024"),
        ("occupancy", ["threads=2.5"], "whole number"),
        ("occupancy", ["threads"], "NAME=VALUE"),
        ("occupancy", ["threads=32", "THREADS=64"], "twice"),
        ("occupancy", ["gpu=MI300X"], "CUDA SM"),
        ("amdahl", ["share=0,5"], "takes a number"),
        ("amdahl", ["share=30"], "0 to 1"),
        ("amdahl", ["speedup=nan"], "takes a number"),
        ("amdahl", ["speedup=1e999"], "is out"),
        ("amdahl", ["speedup=" + "9" * 500], "limit"),
        ("amdahl", ["gpu=H1000"], "Unknown GPU"),
        ("tiling", ["size=4k of anything"], "takes a number"),
        ("launch-overhead", ["kernel_us=4ms"], "takes a number"),
        ("all-reduce", ["link_gb_per_s=50GB/s"], "takes a number"),
        ("roofline", ["dtype=fp4"], "No fp4 rate"),
        ("peak", ["gpu=B200"], "flop_per_clock"),
        ("parameters", ["model=gpt-9"], "ceiling-scout model"),
        ("parameters", ["chosen_experts=9"], "chosen_experts"),
        ("layout", ["shape=4,2"], "same number"),
        ("rank-groups", ["gpus=33"], "multiple"),
    ],
)
def test_bad_values_get_a_message(topic, words, message):
    with pytest.raises(ScoutError, match=message):
        derive(topic, read_assignments(words))


def test_a_nested_layout_has_the_offsets_of_cutes_own_example():
    layout = {"shape": "(2,(2,2))", "stride": "(4,(2,1))"}
    offsets = [derive("layout", layout | {"index": str(index)}).answer.value for index in range(8)]
    assert offsets == [0, 4, 2, 6, 1, 5, 3, 7]


def test_rank_groups_meet_only_at_the_rank():
    groups = [set(row[-1].split()) for row in derive("rank-groups", {"rank": "45"}).table.rows]
    assert sum(map(len, groups)) == len(set.union(*groups)) + 3
    assert set.intersection(*groups) == {"45"}


def test_a_batch_of_tokens_reads_more_experts_than_one_token():
    def weights(batch):
        steps = {
            step.symbol: step.value for step in derive("decode-rate", {"model": "mixtral-8x7b", "batch": batch}).steps
        }
        return steps["weights"] / 2 + steps["embedding"]

    assert (weights("1"), weights("1000")) == (12_879_925_248, 46_702_792_704)


def test_every_finding_links_to_a_topic_and_a_reading():
    for rule in all_rules():
        assert derive(rule.derive, {}).steps
        assert find_reading(rule.reading).id == rule.reading


def test_every_reading_links_to_real_topics():
    assert {topic for reading in readings() for topic in reading.topics} == set(topics())


def test_the_measurable_topics_are_those_with_a_probe():
    pytest.importorskip("torch")
    from ceiling_scout.learn.probes.catalog import PROBES

    assert set(PROBES) == set(MEASURABLE) <= set(topics())


def test_json_keeps_its_fields():
    document = json.loads(to_json(derive("occupancy", {"threads": "128"})))
    assert list(document) == [
        "topic", "title", "command", "gpu", "answer", "given", "steps", "table", "follows", "readings", "measurement",
    ]  # fmt: skip
    assert list(document["answer"]) == ["symbol", "meaning", "formula", "filled_in", "value", "unit"]
    assert document["command"] == "ceiling-scout derive occupancy threads=128"


def test_the_manual_lists_every_topic():
    manual = (Path(__file__).parents[2] / "docs" / "deriving.md").read_text(encoding="utf-8")
    assert [
        name
        for name, topic in topics().items()
        if f"`{name}`{'*' * (name in MEASURABLE)} | {topic.title} |" not in manual
    ] == []


def test_a_hybrids_requests_each_hold_their_state():
    values = {step.symbol: step.value for step in derive("kv-cache", {"model": "Nemotron-H-8B"}).steps}
    each = 608 * 16_384 + 24 * (8192 * 128 + 10_240 * 4) * 2
    assert values["paged"] == values["free"] // each


@pytest.mark.parametrize("topic", ["decode-rate", "hybrid-cache", "disaggregation"])
def test_serving_topics_say_when_the_step_does_not_fit(topic):
    assert "does not fit" in derive(topic, {"batch": "4096"}).follows[0]
    assert "does not fit" not in derive(topic, {}).follows[0].partition(".")[0]
