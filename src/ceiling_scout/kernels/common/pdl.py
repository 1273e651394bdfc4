"""The host's half of programmatic dependent launch (PDL): see `pdl_kernel.py`."""

import functools

import torch


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.version.cuda) and torch.cuda.get_device_capability(device) >= (9, 0)


def pdl_options(use_pdl: bool) -> dict[str, bool]:
    """For a launch. Other GPUs' compilers do not know the option."""
    return {"USE_PDL": True, "launch_pdl": True} if use_pdl else {"USE_PDL": False}


def pdl_fence(device: torch.device) -> None:
    """No later kernel starts until every earlier one has ended and its writes can be seen."""
    if supports_pdl(device):
        from ceiling_scout.kernels.common.pdl_kernel import fence

        with torch.cuda.device(device):
            fence[(1,)](num_warps=1, **pdl_options(True))
