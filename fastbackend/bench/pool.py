"""Random data for timed calls, drawn once."""

import math

import torch
from torch import Tensor

_ALIGNMENT = 512  # elements


def _stride(elements: int) -> int:
    return math.ceil(elements / _ALIGNMENT) * _ALIGNMENT


def clones(count: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """`count` contiguous, aligned copies of these tensors, from one allocation and one launch for each tensor."""
    stacks = (
        tensor.new_empty(count, _stride(tensor.numel()))[:, : tensor.numel()].view(count, *tensor.shape).copy_(tensor)
        for tensor in tensors
    )
    return list(zip(*stacks, strict=True))


class Pool:
    """Normal bf16 values that every case views as its weights or caches. In e4m3, `std` is their scale."""

    def __init__(self, std: float, device: str = "cuda", elements: int = 2 << 30) -> None:
        self.std, self.device = std, device
        self._elements, self._values = elements, dict[bool, Tensor]()

    def _draw(self, elements: int, fp8: bool) -> Tensor:
        values = torch.empty(elements, dtype=torch.bfloat16, device=self.device)
        return values.normal_().to(torch.float8_e4m3fn) if fp8 else values.normal_(0, self.std)

    def room(self, nbytes: int) -> int:
        """How many tensors of this size take no more memory than the pool does. At least one."""
        return max(1, 2 * self._elements // nbytes)

    def copies(self, most: int, *shape: int, fp8: bool = False) -> Tensor:
        """[copies, *shape]: as many disjoint tensors as fit, at least one and at most `most`."""
        size = math.prod(shape)
        stride = _stride(size)
        if stride > len(self._values.get(fp8, ())):
            self._values[fp8] = self._draw(max(stride, self._elements), fp8)
        count = min(most, len(self._values[fp8]) // stride)
        return self._values[fp8][: count * stride].view(count, stride)[:, :size].unflatten(1, shape)
