"""Contiguous copies, for tensors whose memory layout is unsupported."""

from typing import Any

import torch
from torch import Tensor


def flatten(tensors: Any) -> list[Tensor]:
    """The tensors in a tensor, in nested lists of them, or in None."""
    if isinstance(tensors, Tensor):
        return [tensors]
    return [tensor for part in tensors or () for tensor in flatten(part)]


def copy_contiguous(tensors: Any) -> Any:
    """A copy with the elements in C order, so that ranks whose strides differ still agree."""
    if isinstance(tensors, Tensor):
        return torch.empty(tensors.shape, dtype=tensors.dtype, device=tensors.device).copy_(tensors.detach())
    return None if tensors is None else [copy_contiguous(tensor) for tensor in tensors]


def copy_back(tensors: Any, copies: Any) -> None:
    # This may run on another thread than the one that made inference tensors.
    with torch.inference_mode():
        for tensor, copy in zip(flatten(tensors), flatten(copies), strict=True):
            # An expanded tensor cannot be written, and need not be on the root of a broadcast.
            if 0 not in tensor.stride() or not torch.equal(tensor, copy):
                tensor.data.copy_(copy)
