"""How much memory is held, and how much a measurement may use."""

import gc
import os
from collections.abc import Callable

import torch


def spare_bytes(device: str) -> int:
    """On a GPU, what PyTorch's allocator holds unused counts as spare."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    try:
        with open("/proc/meminfo") as lines:  # noqa: PTH123
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))
    except (OSError, StopIteration):  # not Linux: a quarter of all there is
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 if hasattr(os, "sysconf") else 2**31


def held_bytes() -> int:
    """What is allocated on the GPU, and what CUDA graphs keep in their pools for their next replay."""
    gc.collect()
    torch.cuda.empty_cache()
    pooled = (segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))
    return torch.cuda.memory_allocated() + sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most GPU memory that a call holds beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
