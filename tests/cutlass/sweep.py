"""Take the offered configurations through nvcc's front end, where templates and static_asserts fail.

Those least like the ones before go first. Too slow for the test suite: python tests/cutlass/sweep.py [COUNT]
"""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ceiling_scout.costs.formats import element_bytes
from ceiling_scout.cutlass.architectures import ARCHITECTURES, sm_90
from ceiling_scout.cutlass.problems import INPUTS, SHORT_NAMES, inputs_name, named_dtypes
from ceiling_scout.cutlass.source import cuda_source
from ceiling_scout.cutlass.toolchain import headers, nvcc_flags
from ceiling_scout.hardware.limits import SM_LIMITS

BATCH = 6  # takes about 7 GB


def offered():
    return list(
        dict.fromkeys(
            config
            for architecture in ARCHITECTURES.values()
            for card in architecture.runs_on
            for inputs in architecture.inputs
            for out in INPUTS[inputs][2]
            for config in architecture.configs(named_dtypes(inputs, out), SM_LIMITS[card].shared_bytes_a_block)
        )
    )


def traits(config):
    """What may decide whether it compiles, the weightiest first."""
    widths = element_bytes(config.dtypes.a), element_bytes(config.dtypes.b)
    each = [
        (widths, config.method, sm_90.family(config)),
        config.dtypes,
        (config.method, config.cluster),
        (config.schedule, config.tile[:2]),
        (widths, config.schedule, config.tile),
        (element_bytes(config.dtypes.out), config.method, config.tile[:2]),
        (widths, config.schedule, config.tile, config.cluster),
    ]
    return [(kind, config.architecture, trait) for kind, trait in enumerate(each)]


def most_novel_first(configs):
    left, seen = {config: traits(config) for config in configs}, set()

    def novelty(config):
        return [trait not in seen for trait in left[config]], config.accumulator_registers, config.shared_bytes

    while left:
        config = max(left, key=novelty)
        seen.update(left.pop(config))
        yield config


def in_one_file(configs):
    """Each in a namespace, so that they share the work on CUTLASS's templates."""
    sources = [cuda_source(config).replace('extern "C" ', "") for config in configs]
    defines = {line for source in sources for line in re.findall(r"#define .*\n", source)}
    includes = "".join([*defines, *re.findall(r"#include .*\n", sources[0])])
    return includes + "".join(f"namespace kernel{number} {{\n{source}}}\n" for number, source in enumerate(sources))


def front_end_errors(configs):
    """Of configurations for one architecture."""
    flags = [flag for flag in nvcc_flags(configs[0].architecture) if flag != "-shared"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gemm.cu").write_text(in_one_file(configs))
        command = ["nvcc", *flags, "-ptx", "--fdevice-syntax-only", f"-I{headers()}", "gemm.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return (re.findall(r".*error.*", done.stderr) or [done.stderr]) if done.returncode else []


def batches(configs):
    waiting = {name: [] for name in ARCHITECTURES}
    for config in configs:
        waiting[config.architecture].append(config)
        if len(waiting[config.architecture]) == BATCH:
            yield waiting[config.architecture]
            waiting[config.architecture] = []
    yield from filter(None, waiting.values())


def main(count=None):
    failed = False
    for batch in batches(itertools.islice(most_novel_first(offered()), count)):
        errors = front_end_errors(batch)
        failed |= bool(errors)
        for config in batch:
            dtypes = f"{inputs_name(config.dtypes)} into {SHORT_NAMES[config.dtypes.out]}"
            print("FAILED" if errors else "ok", config.architecture, dtypes, config.label, sep=" | ", flush=True)
        for error in errors[:8]:
            print(error[:400], flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
