"""Split-K: share a GEMM's K dimension between programs, when its tiles alone would leave SMs idle."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from ceiling_scout.kernels.runtime.device import num_sms

_MAX_TILES, _MAX_STREAMS = 1024, 64

# Arrival counters, which each launch leaves at zero. Like cuBLAS's workspace, a row belongs to one stream.
_counters: dict[torch.device, Tensor] = {}
_rows: dict[tuple[torch.device, int], int] = defaultdict(itertools.count().__next__)


class SplitK(NamedTuple):
    grid: tuple[int, int]
    partials: Tensor
    counters: Tensor


def max_splits(tile_tokens: int) -> int:
    """Each split writes and reads a float32 copy of the result, so tall tiles can afford few."""
    return max(2, min(8, 256 // tile_tokens))


def plan_split_k(y: Tensor, tiles: int, steps: int, tile_tokens: int, programs_per_sm: int) -> SplitK:
    room = min(programs_per_sm * num_sms(y.device), _MAX_TILES)
    splits = max(1, min(room // tiles, max_splits(tile_tokens), steps // 2))
    partials = y.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32)
    return SplitK((tiles, splits), partials, counters_on(y.device))


def prepare_counters(device: torch.device) -> None:
    """Best called ahead of any CUDA graph capture, whose memory must not be kept."""
    if device not in _counters and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        counters = torch.zeros(_MAX_STREAMS, _MAX_TILES, dtype=torch.int32, device=device)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # other streams will read them too
        _counters.setdefault(device, counters)


def counters_on(device: torch.device) -> Tensor:
    prepare_counters(device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    row = _rows[device, stream]
    if device in _counters and row < _MAX_STREAMS:
        return _counters[device][row]
    return torch.zeros(_MAX_TILES, dtype=torch.int32, device=device)
