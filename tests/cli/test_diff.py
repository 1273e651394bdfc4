import json

import pytest
from made_up import recorded, trace_path

from ceiling_scout.schema.stored import to_json


def test_two_traces(cli):
    result = cli("diff", trace_path("llama_prefill"), trace_path("llama_prefill_compiled"))
    assert result.returncode == 0
    assert result.stdout.startswith("The step: 52.1 ms → 43.4 ms")
    assert result.stdout.endswith("Next: ceiling-scout rule slow-attention-backend\n")


def test_idle_time_is_named_where_it_is_the_change(cli):
    result = cli("diff", trace_path("llama_token_compiled"), trace_path("llama_token"))
    assert result.stdout.splitlines()[1].startswith("Idle time accounts for +27.6 ms of +28.4 ms")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_equals_its_trace(cli, tmp_path, encoding):
    saved = tmp_path / "report.json"
    saved.write_text(json.dumps(json.loads(to_json(recorded("vit_fp32"))), sort_keys=True), encoding=encoding)
    comparison = json.loads(cli("diff", saved, trace_path("vit_fp32"), "--json").stdout)
    assert (comparison["schema"], comparison["step_change_us"], comparison["ops"]) == (1, 0, [])


@pytest.mark.parametrize("content", [None, "", "a,b\n1,2\n", '{"schema": 1, "remedies": []}', '{"schema": 99}'])
def test_a_bad_file_gets_one_message(cli, tmp_path, content):
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_text(content)
    result = cli("diff", path, trace_path("clean_gemms"))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "bad.json" in result.stderr
