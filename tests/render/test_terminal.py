import io

import pytest
from made_up import TRACES, bf16, fp32, judged, mm, op, recorded

from ceiling_scout.render.terminal import print_report
from ceiling_scout.schema.workload import CUT_OFF, NO_SHAPES, PARTIAL_PEAK


def shown(report, **options):
    file = io.StringIO()
    print_report(report, file=file, **options)
    return file.getvalue()


def opening(report):
    return " ".join(shown(report).split("\n\n")[0].split())


def test_the_first_lines_hold_the_answer():
    assert opening(recorded("vit_fp32")) == (
        "The step takes 19 ms (profiled) on NVIDIA H100 80GB HBM3. Its floor is 11.5 ms (estimated roofs). "
        "Two fixes save an estimated 12 ms, which would lower the floor too. 18% of GPU time is at the ceiling already."
    )


@pytest.mark.parametrize("width", [80, 120])
def test_every_report_fits_one_screen(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    for path in TRACES.glob("*.gz"):
        lines = shown(recorded(path.name.removesuffix(".json.gz"))).splitlines()
        assert len(lines) <= 48
        assert all(len(line) <= width and line == line.rstrip() for line in lines)
        assert lines[-1].startswith("Next: ceiling-scout ")


def test_the_floor_is_not_passed_off_as_covering_uncounted_time():
    assert "leaving out 500 µs" in opening(judged(mm(8192, 8192, 8192, 1500), op("mystery", None, 500)))
    assert "floor is unknown" in opening(judged(mm(8192, 8192, 8192, 1500), op("mystery", None, 5000)))


def test_a_finding_that_a_larger_one_covers_is_not_offered_as_a_second_fix():
    assert "One fix saves" in opening(recorded("bert_infer_compiled"))


def test_like_rows_are_told_apart():
    text = shown(judged(*(op("relu", (tensor(64, 64),), 5) for tensor in (bf16, fp32)), mm(64, 64, 64, 5)))
    assert "relu 64×64, bfloat16" in text and "relu 64×64, float32" in text and "mm 64×64 64×64 " in text


def test_text_from_a_trace_stays_text():
    text = shown(judged(op("[red]a\x1b[2J\nb", None, 5), device_name="\x1b]0;x\x07", notes=["[/bold]\x9b"]))
    assert "[red]a" in text and "[/bold]" in text
    assert not {"\x1b", "\x07", "\x9b"} & set(text)


def test_a_stream_that_takes_only_ascii():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_report(recorded("bert_infer"), next_command="then this", file=file)
    file.seek(0)
    text = file.read()
    assert "32768x768" in text and text.endswith("Next: then this\n")


def test_an_empty_recording():
    assert "no work on a GPU" in opening(judged())


def test_work_that_could_not_be_judged_is_not_called_healthy():
    assert "could not be judged" in opening(judged(op("mystery", None, 5000)))
    assert "Nothing was found" in opening(recorded("clean_gemms"))


@pytest.mark.parametrize("note", [CUT_OFF, NO_SHAPES])
def test_other_notes_do_not_crowd_out_what_the_file_lacks(note):
    stalled = (op("mystery", None, 50, gap=5000) for _ in range(2))
    assert note[:40] in shown(judged(*stalled, roofs=None, notes=[note]))


def test_a_cpus_peak_memory_is_never_shown_without_its_caveat():
    report = judged(op("mystery", None, 50), on_cpu=True, peak_memory_bytes=2**20, notes=["First.", "Second."])
    assert report.notes.index(PARTIAL_PEAK) >= 2
    assert " ".join(shown(report).split()).count(PARTIAL_PEAK) == 1
