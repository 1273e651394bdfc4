"""The CUDA source of one variant of the kernel."""

from pathlib import Path

import jinja2

from ceiling_scout.cutlass.source import ELEMENT_TYPES
from ceiling_scout.cutlass.toolchain import Build
from ceiling_scout.kernels.ops.gemm_epilogue.heuristic import BLOCK_K, BLOCK_M, Epilogue, Tiling


def kernel_build(epilogue: Epilogue, tiling: Tiling) -> Build:
    text = Path(__file__).with_name("kernel.cu.jinja").read_text()
    template = jinja2.Template(text, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    source = template.render(
        epilogue=epilogue, tiling=tiling, block_m=BLOCK_M, block_k=BLOCK_K, element=ELEMENT_TYPES[epilogue.dtype]
    )
    label = f"{epilogue.name} ({epilogue.dtype}, {epilogue.activation or 'no activation'}, {tiling.label})"
    return Build(label, source, "sm_90")
