import json
import math
import shlex
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ceiling_scout.costs.formats import element_bytes
from ceiling_scout.cutlass.architectures import ARCHITECTURES, architecture_of
from ceiling_scout.cutlass.problems import INPUTS, checked_problem, named_dtypes
from ceiling_scout.cutlass.ranking import suggest
from ceiling_scout.hardware.gpus import GPUS, named_gpu
from ceiling_scout.hardware.limits import sm_limits

SERVED = [gpu for gpu in GPUS if any(gpu.architecture in each.runs_on for each in ARCHITECTURES.values())]
CHOICES = [
    (gpu, named_dtypes(inputs, out))
    for gpu in SERVED
    for inputs in architecture_of(gpu).inputs
    for out in INPUTS[inputs][2]
]
SIDES = st.integers(1, 300) | st.integers(1, 40_000)


def suggested(m, n, k, inputs="bf16", gpu="H100"):
    return suggest(checked_problem(m, n, k, named_dtypes(inputs)), named_gpu(gpu))


def test_every_offer_keeps_to_the_limits_of_cutlass_and_the_card():
    for gpu, dtypes in CHOICES:
        for config in architecture_of(gpu).configs(dtypes, sm_limits(gpu).shared_bytes_a_block):
            m, n, k = config.tile
            stage = (m * element_bytes(dtypes.a) + n * element_bytes(dtypes.b)) * k // config.sms_a_tile
            assert 3 * stage <= config.stages * stage <= config.shared_bytes <= sm_limits(gpu).shared_bytes_a_block
            assert config.accumulator_registers <= 192
            rows, columns = (n, m) if config.swapped else (m, n)
            assert config.swapped or dtypes.a == dtypes.b
            assert rows % {"cooperative": 128, "2-sm": 128}.get(config.schedule, 64) == 0
            assert columns % 16 == 0 and columns <= 256
            assert config.cluster[0] % config.sms_a_tile == 0
            assert not (config.stream_k and (config.schedule == "ping-pong" or config.split_k))


@given(SIDES, SIDES, SIDES, st.sampled_from(CHOICES))
def test_any_shape_gets_a_ranking_that_never_beats_the_floor(m, n, k, choice):
    gpu, dtypes = choice
    found = suggest(checked_problem(m, n, k, dtypes), gpu)
    times = [suggestion.time_us for suggestion in found.ranked]
    assert times == sorted(times) and found.floor_us < times[0] < math.inf
    assert found.padded.k * element_bytes(dtypes.b) % 16 == found.padded.n * element_bytes(dtypes.out) % 16 == 0
    assert all(0 < each.busy_share <= 1 and 0 < each.filled_share <= 1 for each in found.ranked)


def test_waves_count_whole_clusters():
    for each in suggested(4096, 4096, 4096).ranked:
        (m, n, _), (along_m, along_n) = each.config.tile, each.config.cluster
        assert each.tiles == math.ceil(4096 / m / along_m) * along_m * math.ceil(4096 / n / along_n) * along_n
        assert each.waves == each.tiles / 132


@pytest.mark.parametrize("gpu", ["A100", "B200"])
def test_few_tiles_and_a_long_k_get_stream_k(gpu):
    assert suggested(256, 256, 65536, gpu=gpu).ranked[0].config.stream_k


def test_on_hopper_few_tiles_and_a_long_k_get_split_k_and_stream_k_is_still_tried():
    best, *others = suggested(256, 256, 65536).ranked[:4]
    assert best.config.split_k and best.slices > 1 and 0.9 < best.waves <= 1 and best.filled_share == 1
    assert f"{best.slices} slices" in best.reasons[-1] and any(each.config.stream_k for each in others)


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (64, 64, 256), (64, 64, 8 * 8191)])
def test_split_k_is_not_ranked_with_many_tiles_or_no_equal_slices(shape):
    assert not any(each.config.split_k for each in suggested(*shape).ranked)


@given(SIDES, SIDES, SIDES)
def test_slices_are_equal_and_aligned_and_fit_one_wave(m, n, k):
    found = suggested(m, n, k)
    for each in found.ranked:
        assert (each.slices > 1) == each.config.split_k and found.padded.k % (8 * each.slices) == 0
        assert each.waves <= 1 or not each.config.split_k


def test_few_rows_are_swapped_onto_a_narrow_tile():
    wide, long = (suggested(3, n, k).ranked[0].config for n, k in ((8192, 1024), (1024, 16384)))
    assert wide.swapped and long.swapped and wide.tile[0] == long.tile[0] == 16 and long.split_k and not wide.split_k


def test_a_width_between_the_usual_ones_fills_the_last_wave():
    best = suggested(66 * 128, 4 * 176, 4096).ranked[0]
    assert best.config.tile[:2] == (128, 176) and best.waves == 2


def test_small_tiles_are_also_offered_twice_as_deep():
    assert [each.config.tile[2] for each in suggested(128, 2048, 2048).ranked].count(128) == 1


def test_dsl_source_is_of_the_first_suggestion_that_it_covers(cli, tmp_path):
    found = json.loads(cli("cutlass", 1, 8192, 2048, "--emit-dsl", tmp_path / "mine.py", "--json").stdout)
    first = next(each["config"] for each in found["ranked"] if not each["config"]["swapped"])
    assert first != found["ranked"][0]["config"] and f"= {tuple(first['tile'])}," in (tmp_path / "mine.py").read_text()


def test_the_table_names_each_variant_in_full(cli):
    text = cli("cutlass", 1, 2048, 8192).stdout
    assert "cooperative split-K  *16x" in text and "* marks" in text and "…" not in text


def test_a_short_k_hides_its_stores_with_ping_pong():
    assert suggested(32768, 3072, 768).ranked[0].config.schedule == "ping-pong"


def test_a_large_product_gets_large_tiles_and_multicast():
    best = suggested(8192, 8192, 8192).ranked[0]
    assert best.limit == "tensor cores" and min(best.config.tile[:2]) >= 128 and best.config.cluster != (1, 1)


def test_fp8_weights_help_where_memory_is_the_limit():
    wide, mixed = (suggested(16, 16384, 8192, inputs).ranked[0] for inputs in ("fp16", "fp16xfp8"))
    assert wide.limit == mixed.limit == "memory" and mixed.time_us < 0.6 * wide.time_us


def test_padding_is_charged():
    odd, even = suggested(4096, 4096, 4095), suggested(4096, 4096, 4096)
    assert even.padding_us == 0 and odd.padding_us > 4 * 4096 * 4096 * 2 / 3350e3
    assert odd.ranked[0].time_us == pytest.approx(even.ranked[0].time_us + odd.padding_us)


def test_dtypes_may_be_spelled_as_torch_does():
    assert named_dtypes(" torch.Float16", "FLOAT32") == named_dtypes("fp16", "fp32")


def test_the_screen_leads_with_the_answer_and_its_next_command_works(cli, tmp_path):
    lines = cli("cutlass", 4096, 50257, 768, "--dtype", "fp8", "--out-dtype", "fp32", "--pick", 2).stdout.splitlines()
    assert "try" in lines[0] and len(lines) <= 30 and "N=50260" in " ".join(lines)
    found = json.loads(cli(*shlex.split(lines[-1])[2:], "--json", cwd=tmp_path).stdout)
    assert found["basis"] == "estimated" and found["emitted"] == ["my_gemm.cu", "my_gemm.py"]
    source = (tmp_path / "my_gemm.cu").read_text()
    assert "tile {}x{}x{}".format(*found["ranked"][1]["config"]["tile"]) in source and "ElementOut = float;" in source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("0 8 8", "M must be from 1"),
        ("8 8 99999999999", "K must be from 1"),
        ("1000000 1000000 8", "matrices take 2 TB"),
        ("8 8 8 --gpu T4", "sm_75"),
        ("8 8 8 --gpu A100 --dtype fp8", "No fp8 kernel"),
        ("8 8 8 --dtype int8", "--dtype is bf16"),
        ("8 8 8 --out-dtype fp16", "bf16 or fp32"),
        ("8 8 8 --pick 9", "from 1 to 8"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    done = cli("cutlass", *arguments.split())
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


def test_it_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from ceiling_scout.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "cutlass", "8", "8", "8", "--emit", tmp_path], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gemm.cu", "gemm.py"]
