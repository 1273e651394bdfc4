from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from ceiling_scout import catalog
from ceiling_scout.analysis.evidence import Evidence
from ceiling_scout.analysis.findings._kernel_trials import kernel_trials
from ceiling_scout.analysis.findings._our_kernels import PACKAGE, Use, use_for
from ceiling_scout.analysis.findings._scans import rows_in_plain_scans
from ceiling_scout.analysis.findings._trials import chain_of, fusion_trial
from ceiling_scout.analysis.findings._wording import counted
from ceiling_scout.analysis.fusion.patterns import ACTIVATIONS
from ceiling_scout.analysis.fusion.planner import Planned, device_savings, step_repeats
from ceiling_scout.analysis.fusion.pricing import has_library_epilogue
from ceiling_scout.analysis.op_stats import Row
from ceiling_scout.analysis.rule import Claim, Rule, Trial
from ceiling_scout.schema.calls import Call
from ceiling_scout.schema.microbench import Chain, Link
from ceiling_scout.schema.report import Verdict
from ceiling_scout.utils.text import duration

OPS_NAMED = 5

_COMPILE = "model.forward = torch.compile(model.forward)"
_TITLES = {  # by our kernel, or else by the kind of fusion
    "linear_cross_entropy": "Fuse the output layer with its loss",
    "cross_entropy": "Fuse the loss",
    "gated_act": "Fuse the gated MLP",
    "gated_linear": "Fuse the gated MLP",
    "linear_act": "Fuse the GEMM with its activation",
    "norm": "Fuse the norm with its neighbours",
    "rotary": "Fuse the rotary embedding",
    "softmax": "Fuse the softmax",
    "gather_scatter": "Fuse the gather with its scatter",
    "gated-mlp": "Fuse the gated MLP",
    "epilogue": "Fuse the GEMM with what follows it",
    "chain": "Compile the memory-bound chains",
}


def detect(evidence: Evidence) -> Iterator[Claim]:
    for (subject, verdict), chosen in _by_fix(evidence).items():
        example = max(chosen, key=lambda planned: planned.saves_us * chosen[planned])
        in_step = step_repeats(chosen)
        now_us = sum(row.call_us * repeats for planned, repeats in in_step.items() for row in _weighed(planned))
        if not now_us:
            continue
        share = sum(planned.saves_us * repeats for planned, repeats in in_step.items()) / now_us
        chains = counted(sum(in_step.values()), "chain")
        inferred = "" if evidence.workload.has_flow else " (inferred)"
        needed = f", over the {evidence.settings.fusion_saving:.0%} bar" if verdict == "custom-kernel" else ""
        use = None if subject == "chain" else use_for(example.fusion, _on_hopper(evidence))
        pattern = _pattern(subject, use, example, evidence)
        yield Claim(
            title=_TITLES[subject],
            why=f"{chains}{inferred} such as {_spelled(_weighed(example))}: {duration(now_us)}. "
            f"Fusion saves {share:.0%}{needed}.",
            fix=_our_fix(use, example, pattern) if use else _library_fix(subject, example, evidence),
            verdict=verdict,
            device_us=device_savings(chosen),
            kernel=f"{PACKAGE}.{use.kernel}" if use else None,
            pattern=pattern,
            trials=partial(_trials, subject, chosen, evidence),
        )


def _pattern(subject: str, use: Use | None, example: Planned, evidence: Evidence) -> catalog.Pattern | None:
    """Whose remedy `optimize` would try here."""
    if _lies_in_no_layer(example, evidence) and not (use and use.kernel.endswith("cross_entropy")):
        return None  # it reaches only the model's forward
    trains = any(op.phase == "backward" for op in evidence.workload.ops)
    if use and (pattern := catalog.of_kernel(use.kernel)).remedy and not (trains and pattern.inference_only):
        return pattern
    if subject == "epilogue" and example.verdict == "use-library":
        gemm = example.fusion.rows[0]
        if not trains and gemm.cost and catalog.LIBRARY_EPILOGUE.accepts(gemm.cost.dtype):
            return catalog.LIBRARY_EPILOGUE
    return catalog.CHAIN if example.verdict == "use-library" else None


def _trials(subject: str, chosen: dict[Planned, int], evidence: Evidence) -> Iterator[Trial]:
    trains = any(op.phase == "backward" for op in evidence.workload.ops)
    yield from kernel_trials(subject, chosen, trains)
    for planned, repeats in chosen.items():
        matmul, *rest = planned.fusion.rows
        if subject == "chain":
            plain, compiled = (chain_of(planned, gemms=False, compiled=each) for each in (False, True))
            yield fusion_trial(planned, repeats, plain, compiled)
        elif planned.verdict == "use-library" and subject == "epilogue" and matmul.name == "addmm" and len(rest) == 1:
            args = (*(matmul.call.args or ())[:5], rest[0].name == "gelu")
            fused = Chain((Link(Call("aten::_addmm_activation", args)),))
            if rest[0].name in ACTIVATIONS:
                yield fusion_trial(planned, repeats, chain_of(planned, gemms=True), fused)


def _by_fix(evidence: Evidence) -> dict[tuple[str, Verdict], dict[Planned, int]]:
    """One finding for each kernel of ours or other fix. All that is left to the compiler makes one more."""
    by_subject: dict[tuple[str, Verdict], dict[Planned, int]] = defaultdict(dict)
    in_scans = rows_in_plain_scans(evidence)  # they have a finding of their own, as attention has
    for planned, repeats in evidence.fusions.chosen.items():
        scans_us = sum(row.call_us for row in planned.fusion.rows if row in in_scans)
        if planned.fusion.kind != "attention" and 2 * scans_us <= planned.fusion.now_us:
            by_subject[_subject(planned, evidence), planned.verdict][planned] = repeats
    least_us = evidence.settings.least_saving * (evidence.timeline.step_us or 0) * evidence.timeline.steps
    by_fix: dict[tuple[str, Verdict], dict[Planned, int]] = defaultdict(dict)
    for (subject, verdict), chosen in by_subject.items():
        too_small_alone = verdict == "use-library" and sum(device_savings(chosen).values()) <= least_us
        by_fix["chain" if too_small_alone and subject != "epilogue" else subject, verdict].update(chosen)
    return by_fix


def _subject(planned: Planned, evidence: Evidence) -> str:
    fusion = planned.fusion
    if evidence.workload.on_cpu:
        return "chain"
    if use := use_for(fusion, _on_hopper(evidence)):
        return use.kernel
    in_cublas = fusion.kind == "epilogue" and has_library_epilogue(fusion.rows)
    return fusion.kind if planned.verdict == "custom-kernel" or in_cublas else "chain"


def _on_hopper(evidence: Evidence) -> bool:
    return evidence.gpu is not None and evidence.gpu.architecture == "sm_90"


def _weighed(planned: Planned) -> tuple[Row, ...]:
    """A custom kernel is held to the whole chain's latency. A compiler leaves the GEMMs as they are."""
    whole = planned.verdict == "custom-kernel" or len(planned.fusion.changed) == 1
    return planned.fusion.rows if whole else planned.fusion.changed


def _spelled(rows: tuple[Row, ...]) -> str:
    names = [name for name, _ in groupby(row.name.removeprefix("native_").lstrip("_") for row in rows)]
    return " → ".join(names if len(names) <= OPS_NAMED else [*names[: OPS_NAMED - 2], "…", names[-1]])


def _our_fix(use: Use, example: Planned, pattern: catalog.Pattern | None) -> str:
    if use.kernel == "gated_act" and example.verdict == "custom-kernel":
        lead = f"Our kernel leaves the GEMMs apart, so it gives about {_compiled_share(example):.0%} of this."
    elif pattern and pattern.kernel:
        lead = "It tries our kernel, which you can call by hand."
    else:
        lead = "By hand, call our kernel."
    return f"{lead} {use.caveat}".rstrip(". ") + f":\n{use.code}"


def _compiled_share(planned: Planned) -> float:
    return max(0.0, planned.fusion.now_us - planned.fusion.library_us) / planned.saves_us


def _lies_in_no_layer(planned: Planned, evidence: Evidence) -> bool:
    in_a_layer = any(op.module for row in planned.fusion.rows for op in row.ops)
    return not in_a_layer and any(op.module for op in evidence.workload.ops)


def _library_fix(subject: str, example: Planned, evidence: Evidence) -> str:
    fusion, names = example.fusion, [row.name for row in example.fusion.rows]
    in_cublas = f"y = torch._addmm_activation(bias, x, weight.T, use_gelu={'gelu' in names})"
    if subject == "chain" and _lies_in_no_layer(example, evidence):
        return (
            "This chain is in none of the model's layers, and cs.optimize reaches only its forward. "
            "Compile the function that holds it:\nfunction = torch.compile(function)"
        )
    if subject == "chain":
        return f"By hand:\n{_COMPILE}"
    if example.verdict == "use-library":
        if ACTIVATIONS.isdisjoint(names):
            return "Let the GEMM add the bias:\ny = F.linear(x.contiguous(), weight, bias)"
        return f"For inference on a 2-D input, cuBLASLt has this epilogue:\n{in_cublas}"
    if names[1:] == ["gelu"]:
        return f"Our kernel does not apply. If GELU's tanh form will do, cuBLASLt fuses that in inference:\n{in_cublas}"
    if fusion.library_us >= fusion.now_us:
        return f"We have no kernel for this. Inductor may find one:\n{_COMPILE.removesuffix(')')}, mode='max-autotune')"
    return f"We have no kernel for this. Compiling gives about {_compiled_share(example):.0%} of it:\n{_COMPILE}"


RULE = Rule(
    code="fusible-chain",
    summary="Ops pass their results through memory where one kernel could keep them on the chip.",
    cause="An elementwise op or a reduction does so little arithmetic that its time is the time to move its tensors. "
    "In a chain, each intermediate is written and read again. Fused, only the inputs and the results that others "
    "need are moved.",
    test="The planner chooses the set of non-overlapping fusions that saves most: GEMM with bias and activation, "
    "gated MLP, norm with residual and activation, linear with loss, gather with scatter, and other chains. "
    "The verdict is custom-kernel if fusion saves over 20% of the chain (fusion-saving) and clearly beats the best "
    "library route. Otherwise it is use-library.",
    saving="The chain's time, less that of its GEMMs and of the bytes still to be moved. Tensors that have other "
    "readers or are saved for backward stay. In a trace, the data flow is inferred from order and shapes.",
    fix="cs.optimize(model, step) tries torch.compile and our kernels, and keeps what is faster. A finding "
    "names our kernel for its chain where we have one, to call by hand. For example:\n"
    f"y = {PACKAGE}.norm(x, weight, bias, residual=residual)\n{_COMPILE}",
    derive="fusion",
    reading="roofline",
    detect=detect,
    gpu_only=False,
)
