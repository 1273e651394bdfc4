"""Rank items by the findings and the GPU of the user's own report."""

import re
from collections import defaultdict

import msgspec

from ceiling_scout.digest.records import Bearing, Item
from ceiling_scout.hardware.gpus import find_gpu
from ceiling_scout.schema.report import Report

# What writing on each finding talks about, as patterns that match from the start of a word.
# A space also matches a hyphen. A finding that is not listed is matched on the words of its code.
TOPICS = {
    "unaligned-gemm": r"(un|mis)aligned (gemm|matri|shape|dimension|memory|access)|(memory|dimension|shape) alignment"
    r"|vocab\w* padding|(irregular|odd) (shape|gemm|matri)|tile quantization",
    "fp32-matmul": r"tf32|tensorfloat|(mixed|low|reduced|half) precision|bf16|bfloat16|fp16|fp32 emulation",
    "nchw-layout": r"nchw|nhwc|channels last|(tensor|data|memory) layout|layout (transform|conver)|implicit gemm",
    "launch-bound": r"cuda ?graph|kernel launch|launch (overhead|latenc|bound)|mega ?kernel|persistent kernel"
    r"|(cpu|host|dispatch) overhead",
    "host-sync": r"(host|cpu)( device| gpu| side)? sync|(device|gpu) (host|cpu) sync|sync\w* (stall|free)"
    r"|async\w* scheduling",
    "input-bound": r"data ?load|(input|data|preprocessing) pipeline|data stall|gpu starvation",
    "recompile": r"recompil|dynamic shape|graph break|torchdynamo|torch\.compile|compil\w* (time|cache)",
    "pageable-copy": r"pageable|pinned memory|page locked|host to device|pcie (transfer|bandwidth)|gpudirect"
    r"|(cpu gpu|host device) (data )?transfer",
    "unfused-optimizer": r"fused (optimizer|adam)|optimizer (step|fusion|state|kernel)|multi tensor apply",
    "written-out-attention": r"flash ?attention|flex ?attention|(fused|memory efficient|io aware) attention|sdpa"
    r"|attention kernel|online softmax",
    "slow-attention-backend": r"flash ?attention|flashinfer|flex ?attention|attention (kernel|backend)|sdpa"
    r"|(cudnn|paged) ?attention",
    "scan-fallback": r"mamba|state space (model|duality)|delta ?(rule|net)|linear attention|selective scan",
    "fusible-chain": r"(kernel|operator|op|epilogue|loop|graph) fusion|fus(ed|ing|es) (\w+ )?(kernel|operat|epilogue)"
    r"|epilogue|torchinductor|mega ?kernel",
    "wave-quantization": r"(wave|tile) quantization|stream k\b|split k\b|tile (size|schedul|shape)|tail effect"
    r"|sm (utili[sz]ation|occupancy)|persistent (kernel|gemm)",
    "sparse-weights": r"spmm|2:4|n:m spars|(structured|block|weight) spars|sparse (matri|tensor core|gemm|weight)"
    r"|cusparse|weight pruning",
    "exposed-collective": r"all ?(reduce|gather)|reduce ?scatter|all to all|nccl|collective communication"
    r"|communication (overlap|overhead)|overlap\w* (of )?(comput|communic)",
    "straggler": r"straggler|(work)?load imbalance|slow (node|rank|worker)|fail slow",
}
ARCHITECTURES = {
    "sm_70": r"volta\b",
    "sm_75": r"turing (gpu|architecture)",
    "sm_80": r"ampere|sm_?80",
    "sm_86": r"ampere|sm_?86",
    "sm_89": r"ada lovelace|sm_?89",
    "sm_90": r"hopper|sm_?90|wgmma|h100|h200|h800",
    "sm_100": r"blackwell|sm_?100|tcgen05|nvfp4",
    "sm_120": r"blackwell|sm_?120|nvfp4",
    "sm_121": r"blackwell|sm_?121|dgx spark",
    "gfx90a": r"cdna|rocm",
    "gfx942": r"cdna|rocm",
}
MIN_FINDING_WEIGHT = 0.1
GPU_WEIGHT = 0.04  # even in a title it counts for less than the smallest finding
TITLE_FACTOR = 2


class _Interest(msgspec.Struct):
    subject: Bearing
    pattern: re.Pattern[str]
    weight: float


class Interests:
    """A finding weighs its share of the largest saving, and twice that when the title is what matches."""

    def __init__(self, report: Report) -> None:
        savings: defaultdict[str, float] = defaultdict(float)
        for finding in report.findings:
            savings[finding.code] += max(finding.saves_us, 0)
        largest = max(savings.values(), default=0) or 1
        self._interests = [
            _Interest(
                Bearing("finding", code, []),
                _pattern(TOPICS.get(code) or _literal(code)),
                max(saving / largest, MIN_FINDING_WEIGHT),
            )
            for code, saving in sorted(savings.items(), key=lambda pair: -pair[1])
        ]
        if gpu := find_gpu(report.device.judged_as) or find_gpu(report.device.name):
            model = gpu.name.partition("-")[0].replace("RTX", "RTX ?")
            terms = "|".join(filter(None, [rf"{model}s?\b", ARCHITECTURES.get(gpu.architecture)]))
            self._interests.append(_Interest(Bearing("gpu", gpu.name, []), _pattern(terms), GPU_WEIGHT))

    def note(self) -> str:
        names = ", ".join(interest.subject.name for interest in self._interests)
        return f"Ranked for: {names}" if names else "Not ranked: the report has no findings and no known GPU"

    def judge(self, item: Item) -> tuple[float, list[Bearing]]:
        """The item's relevance, and the reasons for it."""
        score, bearings = 0.0, []
        for interest in self._interests:
            terms = {match[0].casefold(): match[0] for match in interest.pattern.finditer(f"{item.title}\n{item.text}")}
            if terms:
                score += interest.weight * (TITLE_FACTOR if interest.pattern.search(item.title) else 1)
                bearings.append(msgspec.structs.replace(interest.subject, terms=list(terms.values())[:3]))
        return round(score, 3), bearings


def _literal(code: str) -> str:
    return " ".join(re.findall(r"\w+", code)) or "(?!)"


def _pattern(terms: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{terms.replace(' ', '[- _]')})\w*", re.IGNORECASE)
