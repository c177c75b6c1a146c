"""The ranges of a prompt whose tokens all see each other: Gemma 3's images."""

from typing import Any

import torch
from torch import Tensor

from fastbackend.engines.support import mask_objection

# The classes that ask this of SGLang's Triton backend. Under its others, their images are causal.
_MODELS = ("Gemma3ForConditionalGeneration",)


def has_image_ranges(model: Any, capability: tuple[int, int]) -> bool:
    return type(model).__name__ in _MODELS and not mask_objection(capability)


def image_ranges(batch: Any) -> Tensor | None:
    """[requests, images, 2] for the images that hold a query of this batch, or None if there is none."""
    if not batch.forward_mode.is_extend_without_speculative() or not batch.mm_inputs:
        return None
    requests = zip(batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
    rows = [_ranges(inputs.mm_items, cached, cached + new) if inputs else [] for inputs, cached, new in requests]
    if not (most := max(map(len, rows))):
        return None
    padded = [row + [(0, 0)] * (most - len(row)) for row in rows]
    ranges = torch.tensor(padded, dtype=torch.int32, pin_memory=batch.seq_lens.is_cuda)
    return ranges.to(batch.seq_lens.device, non_blocking=True)


def _ranges(items: list[Any], begin: int, end: int) -> list[tuple[int, int]]:
    spans = (span for item in items if item.is_image() for span in item.offsets or ())
    return [(first, last + 1) for first, last in spans if last >= begin and first < end]
