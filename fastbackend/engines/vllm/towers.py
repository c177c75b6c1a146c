"""Attention of vision and audio towers. vLLM has no backend to choose there, so each layer's method is replaced."""

from dataclasses import dataclass, field
from itertools import count
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.platforms import current_platform

from fastbackend import plan_varlen_attention, varlen_attention
from fastbackend.engines.report import Report
from fastbackend.engines.support import (
    MAX_REQUESTS,
    dtype_objection,
    head_size_objection,
    heads_are_aligned,
)
from fastbackend.engines.vllm import chosen_for_all_layers
from fastbackend.ops.library import define_op

_layer_numbers = count()


def take(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    layers: list[Any] = [module for module in modules if isinstance(module, MMEncoderAttention)]
    for layer in layers:
        if report.decide("vision attention", objection or _objection(layer, config)):
            # A tensor, since a number would be a constant of the compiled graph that a tower's blocks share.
            layer.fastbackend_number = torch.tensor([next(_layer_numbers)], device="cpu")
            layer.fastbackend_stock = layer._forward_method
            layer._forward_method = MethodType(_forward, layer)


def _objection(layer: Any, config: VllmConfig) -> str | None:
    if not chosen_for_all_layers(config):
        return "CUSTOM was asked for in other layers"
    if named := getattr(config.model_config.multimodal_config, "mm_encoder_attn_backend", None):
        return f"{named.name} was asked for"
    if layer.fp8_enabled or layer.attn_backend.name == "FLASHINFER":  # The latter is given offsets for lengths.
        return "the tower is set up for cuDNN"
    if type(layer).forward_cuda is not MMEncoderAttention.forward_cuda:
        return "attention has a forward of its own"
    if config.compilation_config.cudagraph_mm_encoder:  # A graph would hold a plan for each layer.
        return "the tower runs in CUDA graphs"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance with a mask that is not plainly causal"
    capability = tuple(current_platform.get_device_capability())
    return dtype_objection(layer.dtype) or head_size_objection(layer.head_size, capability)


def _forward(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Any:
    """The first two dimensions are the batch and its tokens, and `cu_seqlens` counts through both."""
    batch, length = query.shape[:2]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    one_dtype = query.dtype == key.dtype == value.dtype == layer.dtype
    if key.shape[1] != length or sequences > MAX_REQUESTS or not one_dtype:
        return layer.fastbackend_stock(query, key, value, cu_seqlens, max_seqlen, sequence_lengths)
    q, k, v = layer.view_qkv_to_4d(query, key, value, batch, length, length)
    out = _tower_attention_op(q, k, v, cu_seqlens, max_seqlen, layer.scale, layer.fastbackend_number)
    return out if query.dim() == 4 else out.flatten(2)


@dataclass
class _SharedPlan:
    shapes: tuple[torch.Size, torch.Size]
    plan: Any
    readers: set[int] = field(default_factory=set)


# By the tensor of the sequences' starts, with which a plan dies. `_EQUAL_LENGTHS` stands in where there is none.
_plans = WeakIdKeyDictionary()
_EQUAL_LENGTHS = torch.empty(0, device="cpu")


def _plan(q: Tensor, k: Tensor, starts: Tensor | None, longest: Tensor | None, layer: int) -> Any:
    """The plan that an earlier layer made in this pass through the tower, or else a new one.

    Nothing announces a pass, and `starts` may have been rewritten in place, so a layer that comes again begins one.
    """
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        # A graph must hold its own planning and that memory, and may be replayed on sequences of any length.
        return _new_plan(q, k, starts, None)
    owner = _EQUAL_LENGTHS if starts is None else starts
    shared = _plans.get(owner)
    if shared is None or shared.shapes != (q.shape, k.shape) or layer in shared.readers:
        shared = _plans[owner] = _SharedPlan((q.shape, k.shape), _new_plan(q, k, starts, longest))
    shared.readers.add(layer)
    return shared.plan


def _new_plan(q: Tensor, k: Tensor, starts: Tensor | None, longest: Tensor | None) -> Any:
    batch, length, heads, head_size = q.shape
    if starts is None:
        starts, max_len = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=q.device), length
    else:  # vLLM gives 0 where its own kernel needs no bound. One that is on the GPU is not worth waiting for.
        max_len = (int(longest) if longest is not None and longest.is_cpu else 0) or batch * length
    return plan_varlen_attention(
        starts.detach().to(q.device, torch.int32),  # Another object, or the plan would keep its owner alive.
        num_tokens=batch * length,
        max_len=max_len,
        num_heads=heads,
        num_kv_heads=k.shape[2],
        head_size=head_size,
    )


def _rows(x: Tensor) -> Tensor:
    """[tokens, heads, D], copied only if the kernel could not read it in place."""
    rows = x.flatten(0, 1)
    return rows if heads_are_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)


def _new_output(q: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape)


def _tower_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, longest: Tensor | None, scale: float, layer: Tensor
) -> Tensor:
    out = _new_output(q)
    if out.numel():
        plan = _plan(q, k, starts, longest, int(layer))
        varlen_attention(_rows(q), _rows(k), _rows(v), plan, scale=scale, out=out.flatten(0, 1))
    return out


# An op, so that a compiled tower neither traces the search for a plan nor reads `longest` as it compiles.
_tower_attention_op = define_op(
    "vllm_tower_attention(Tensor q, Tensor k, Tensor v, Tensor? starts, Tensor? longest, float scale, Tensor layer) "
    "-> Tensor",
    _tower_attention,
    _new_output,
)
