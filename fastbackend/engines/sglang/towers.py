"""Attention of vision and audio towers, which has backends of its own. Ours takes the place of their call to FA3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention import vision
from torch import Tensor, nn

from fastbackend import plan_varlen_attention, varlen_attention
from fastbackend.engines.hooks import replaced
from fastbackend.engines.report import Report
from fastbackend.engines.sglang.versions import resolved
from fastbackend.engines.support import dtype_objection, head_size_objection, heads_are_aligned
from fastbackend.ops.varlen import VarlenPlan

# Windowed and full layers alternate. Each plan holds scratch memory.
_KEPT_PLANS = 2


def take_towers(
    modules: list[nn.Module], runner: Any, capability: tuple[int, int], objection: str | None, report: Report
) -> None:
    plans = _Plans()
    objection = objection or dtype_objection(runner.dtype)
    if named := getattr(resolved(runner.server_args), "mm_attention_backend", None):
        objection = objection or f"{named} was asked for"
    for layer in (module for module in modules if isinstance(module, vision.VisionAttention)):
        core = layer.qkv_backend
        other = None if type(core) is vision.VisionFlash3Attention else f"run by {type(core).__name__}"
        if report.decide("vision attention", objection or other or head_size_objection(layer.head_size, capability)):
            core.forward = partial(_forward, core.forward, partial(_attend, vision.flash_attn_func, plans, core))


def _forward(stock_forward: Callable[..., Tensor], attend: Any, *arguments: Any, **options: Any) -> Tensor:
    """SGLang's code still works out the lengths, which models give in many forms."""
    with replaced(vision, "flash_attn_func", attend):
        return stock_forward(*arguments, **options)


def _attend(
    stock: Callable[..., Tensor], plans: "_Plans", layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    rest = dict(options)
    starts, longest, scale = rest.pop("cu_seqlens_q"), rest.pop("max_seqlen_q"), rest.pop("softmax_scale", None)
    (behind, ahead), sinks = rest.pop("window_size", (-1, -1)), rest.pop("sinks", None)
    alike = rest.pop("cu_seqlens_k") is starts and k.shape == v.shape and len(q) == len(k) and behind == ahead
    # A padded batch has more options.
    plain = alike and rest.keys() == {"max_seqlen_k"}
    if not plain or dtype_objection(q.dtype) or not all(map(heads_are_aligned, (q, k, v))):
        return stock(q, k, v, **options)
    sizes = {"num_tokens": len(q), "num_heads": q.shape[1], "num_kv_heads": k.shape[1], "head_size": q.shape[2]}
    plan = plans.get(layer, starts, max_len=int(longest), window=behind + 1 if behind >= 0 else None, **sizes)
    return varlen_attention(q, k, v, plan, scale=scale, sinks=sinks)


class _Plans:
    """Shared by the layers in one pass. Lengths may change in place between passes, and a graph must hold its plans."""

    def __init__(self) -> None:
        self._passed: set[nn.Module] = set()
        self._plans: dict[tuple[Any, ...], VarlenPlan] = {}

    def get(self, layer: nn.Module, starts: Tensor, **settings: Any) -> VarlenPlan:
        if layer in self._passed:
            self._passed.clear()
            self._plans.clear()
        self._passed.add(layer)
        key = starts, *settings.values()  # A tensor hashes by its identity.
        if key not in self._plans:
            if len(self._plans) == _KEPT_PLANS:
                self._plans.clear()
            self._plans[key] = plan_varlen_attention(starts.to(torch.int32), **settings)
        return self._plans[key]
