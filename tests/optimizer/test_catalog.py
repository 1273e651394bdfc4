"""What the report promises, the optimizer must find. Both see the same model, and neither runs it."""

import catalog_models
import pytest
import torch

from ceiling_scout import catalog, kernels
from ceiling_scout.analysis.rule import all_rules
from ceiling_scout.hardware.gpus import named_gpu
from ceiling_scout.kernels.ops.gemm_epilogue import launch
from ceiling_scout.optimizer.fx.canonical import canonicalize
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.predict.prediction import predict
from ceiling_scout.schema.prediction import Request

# A prediction has no kernels' names, weights' values or host time. Their findings are tested on recorded traces.
NEEDS_A_RUN = {"needless-mask", "nchw-conv2d", "sparse-weight", "launch-bound", "padding"}
PAIRS = [
    pattern
    for pattern in catalog.PATTERNS.values()
    if pattern.finding and pattern.remedy and known_remedies()[pattern.remedy].rewrites()
    if pattern.name not in NEEDS_A_RUN
    if pattern is not catalog.LINEAR_SCAN  # only our own tracer finds it: see test_hybrids.py
]


@pytest.mark.parametrize("pattern", catalog.PATTERNS.values(), ids=catalog.PATTERNS)
def test_each_name_is_real(pattern):
    assert pattern.finding in (None, *(rule.code for rule in all_rules()))
    assert pattern.remedy in (None, *known_remedies())
    assert pattern.kernel in (None, *kernels.__all__)


@pytest.mark.parametrize("pattern", PAIRS, ids=lambda pattern: pattern.name)
def test_the_finding_and_its_remedy_fire_on_one_model(pattern, monkeypatch):
    function = pattern.name.replace("-", "_")
    report = predict(f"{catalog_models.__file__}:{function}", [named_gpu("H100")], Request())
    promised = [(finding.code, finding.remedy, finding.kernel) for finding in report.findings]
    assert (pattern.finding, pattern.remedy, pattern.kernel and f"{kernels.__name__}.{pattern.kernel}") in promised

    for name, value in {"unsupported_reason": None, "num_sms": 132, "entry_point": "built"}.items():
        monkeypatch.setattr(launch, name, lambda *_, value=value: value)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, step = getattr(catalog_models, function)()
        remedy = known_remedies()[pattern.remedy](model)

        def backend(graph, _):
            canonicalize(graph)
            remedy.rewrite(graph)
            return lambda *_: [None] * len(graph.graph.output_node().args[0])

        model.forward = torch.compile(model.forward, backend=backend)
        step()
    assert remedy.summary()


@pytest.mark.parametrize(("size", "padded"), [(50257, 50304), (130, 144), (4097, 4160), (7, 16)])
def test_padding_adds_little(size, padded):
    assert catalog.padded_size(size) == padded
