"""What differs between Triton 3.6 and 3.9. Triton is imported only when one of these names is used."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

TESTED_RELEASES = ("3.6", "3.8")  # those whose build of our Gluon kernels has passed the tests on a GPU

_LANGUAGE = "triton.experimental.gluon.language"
_TMA = f"{_LANGUAGE}.nvidia.hopper.tma"
# Gluon's builtins, by our name for them. The newest spelling comes first: 3.9 keeps the old as stubs that raise.
_BUILTINS = {
    "barrier": (_LANGUAGE, "barrier", "thread_barrier"),
    "tma_load": (_TMA, "async_load", "async_copy_global_to_shared"),
    "tma_store": (_TMA, "async_store", "async_copy_shared_to_global"),
    "tma_reduce_add": (_TMA, "async_atomic_add"),
    "cp_async": (f"{_LANGUAGE}.nvidia.ampere.async_copy", "async_load", "async_copy_global_to_shared"),
}


def version() -> str:
    return import_module("triton").__version__


def is_tested() -> bool:
    return _release() in TESTED_RELEASES


def second_lane_axis() -> int:
    """Of a 3-D load that is contiguous along its last axis alone: the axis that a warp's other lanes spread over."""
    return 0 if _release() == "3.6" else 1


def unspecialized(kernel: Any) -> list[bool]:
    """For each parameter, whether one binary serves all its values of one type."""
    return [parameter.do_not_specialize for parameter in kernel.params]


def launcher_of(compiled: Any) -> Callable[..., None]:
    """It takes a grid's two sides, a stream, and the kernel's arguments with addresses in place of tensors."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(x: int, y: int, stream: int, *arguments: Any) -> None:
        run(x, y, 1, stream, function, metadata, None, None, None, *arguments)

    launch.binary = compiled  # type: ignore[attr-defined]  # it is unloaded once nothing holds it
    return launch


def _release() -> str:
    return ".".join(version().split(".")[:2])


def __getattr__(name: str) -> Any:
    """Looked up on use, so that a release without one of them costs only the Gluon kernels that need it."""
    if name in _BUILTINS:
        path, *spellings = _BUILTINS[name]
        module = import_module(path)
        for spelling in spellings:
            if hasattr(module, spelling):
                return getattr(module, spelling)
        if name == "tma_reduce_add":
            return import_module(f"{_LANGUAGE}._core").builtin(_tma_reduce_add)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _tma_reduce_add(descriptor: Any, coord: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 can build it, but has no function for it."""
    from triton._C.libtriton import ir

    coord = _semantic._convert_to_ir_values(coord, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coord, source.handle)
