"""Chooses between our attention backend and vLLM's own, layer by layer."""

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from fastbackend.engines.hooks import objection_of, replaced, subclass_objection
from fastbackend.engines.report import Report
from fastbackend.engines.support import e4m3_cache_objection, e4m3_objection
from fastbackend.engines.vllm import chosen_for_all_layers, is_our_slot
from fastbackend.engines.vllm.backend import E4M3_CACHES, Backend, Impl
from fastbackend.engines.vllm.metadata import BATCH_FIELDS, Builder

# Chunked local, static-sink and pooled attention rewrite the batch with a stock backend's behaviour in mind.
_SPECIAL = "not a plain attention layer"
# The arguments of `Attention` that we serve or that the selector judges. Any other must keep its default.
_KNOWN_ARGUMENTS = {
    *("self", "num_heads", "head_size", "head_size_v", "scale", "num_kv_heads", "cache_config", "quant_config"),
    *("logits_soft_cap", "per_layer_sliding_window", "prefix", "attn_type", "kv_sharing_target_layer_name"),
    *("use_mm_prefix", "mm_prefix_clamp_sliding_window", "attn_backend", "sinks"),
}


def release_objection() -> str | None:
    """Why this release could not run `Backend`, beyond the names that it imports."""
    fields = {field.name for field in dataclasses.fields(CommonAttentionMetadata)}
    if missing := sorted(BATCH_FIELDS - fields):
        raise AttributeError(f"CommonAttentionMetadata has no {', '.join(missing)}")
    return (
        subclass_objection(Backend, AttentionBackend)
        or subclass_objection(Impl, AttentionImpl)
        or subclass_objection(Builder, AttentionMetadataBuilder)
    )


@contextmanager
def selecting_attention(config: VllmConfig, objection: str | None, report: Report) -> Iterator[None]:
    """Give `Backend` to each layer built inside this context that it can serve, and stock code to the others.

    vLLM's selector has no fallback from a named backend, and does not see arguments such as ALiBi slopes, so both it
    and the layer's constructor are wrapped. A platform plugin could choose too, but would replace the CUDA platform.
    """
    stock_init, stock_select = Attention.__init__, selector._cached_get_attn_backend
    signature = inspect.signature(stock_init)
    layer_objection: str | None = _SPECIAL
    selections = 0

    def init(*args: Any, **kwargs: Any) -> None:
        nonlocal layer_objection
        layer_objection = objection_of(_layer_objection, signature.bind(*args, **kwargs))
        stock_init(*args, **kwargs)
        layer_objection = _SPECIAL

    def select(backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> type:
        nonlocal selections
        reason = (
            objection
            or _choice_objection(backend, config)
            or objection_of(_config_objection, get_current_vllm_config())
            or objection_of(_cache_objection, attn_selector_config)
            or layer_objection
        )
        selections += 1
        if report.decide("attention", reason):
            return Backend
        return stock_select(None if is_our_slot(backend) else backend, attn_selector_config, *args, **kwargs)

    with replaced(Attention, "__init__", init), replaced(selector, "_cached_get_attn_backend", select):
        yield
    layers = config.compilation_config.static_forward_context.values()
    for _ in range(sum(map(_attends, layers)) - selections):
        report.decide("attention", objection or "the model names its own backend")


def _attends(layer: object) -> bool:
    """Some models bring an attention layer of their own. Experts, mixers and bare caches register in the same place."""
    names = [base.__name__ for base in type(layer).__mro__]
    return "MambaBase" not in names and any(name.endswith("Attention") for name in names)


def _choice_objection(backend: Any, config: VllmConfig) -> str | None:
    if backend is None:
        return None if chosen_for_all_layers(config) else "CUSTOM was asked for in other layers"
    return None if is_our_slot(backend) else f"{backend.name} was asked for"


def _layer_objection(call: inspect.BoundArguments) -> str | None:
    arguments = dict(call.arguments)
    if type(arguments["self"]) is not Attention:
        return _SPECIAL
    if arguments.get("alibi_slopes") is not None:
        return "ALiBi"
    if arguments.get("head_size_v") not in (None, arguments["head_size"]):
        return "keys and values differ in size"
    extra = arguments.pop("extra_impl_args", {})
    defaults = call.signature.parameters
    changed = {name for name, value in arguments.items() if not _is_default(value, defaults[name].default)}
    if unknown := sorted(changed.union(extra) - _KNOWN_ARGUMENTS):
        return f"the layer needs {', '.join(unknown)}"
    return None


def _is_default(value: object, default: object) -> bool:
    return value is default or (default is None and value is False)


def _config_objection(config: VllmConfig) -> str | None:
    if config.parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism"
    if config.model_config.is_diffusion:
        return "a mask for each request"
    if config.model_config.rswa_window is not None:
        return "a window that keeps the prompt"
    # It replays full CUDA graphs on requests of unequal lengths, and refuses to start on a backend that cannot.
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        return "adaptive verification"
    if config.cache_config.kv_sharing_fast_prefill:
        return "--kv-sharing-fast-prefill"
    return None


def _cache_objection(layer: Any) -> str | None:
    capability = current_platform.get_device_capability()
    if layer.kv_cache_dtype in E4M3_CACHES:
        if objection := e4m3_objection(tuple(capability)) or e4m3_cache_objection(layer.head_size):
            return objection
    elif layer.kv_cache_dtype not in (None, "auto", str(layer.dtype).removeprefix("torch.")):
        return f"the KV cache is {layer.kv_cache_dtype}"
    return ", ".join(Backend.validate_configuration(device_capability=capability, **layer._asdict())) or None
