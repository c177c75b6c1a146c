"""Chooses between our attention backend and vLLM's own, layer by layer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, EncoderOnlyAttention
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from fastbackend.engines.hooks import objection_of, replaced, subclass_objection
from fastbackend.engines.report import Report
from fastbackend.engines.support import e4m3_cache_objection, e4m3_objection, mask_objection
from fastbackend.engines.vllm import chosen_for_all_layers, is_our_slot
from fastbackend.engines.vllm.backend import E4M3_CACHES, Backend, Impl
from fastbackend.engines.vllm.encoder import EncoderBackend
from fastbackend.engines.vllm.metadata import BATCH_FIELDS, Builder, require_batch_fields
from fastbackend.engines.vllm.ranges import RangesBackend, gets_ranges, ranges_objection

# These ask for a backend before `Attention`'s constructor would, and wrap it in one that rewrites each batch.
_ASK_EARLY = ChunkedLocalAttention, EncoderOnlyAttention
# The arguments of `Attention` that we serve or that the selector judges. Any other must keep its default.
_KNOWN_ARGUMENTS = {
    *("self", "num_heads", "head_size", "head_size_v", "scale", "num_kv_heads", "cache_config", "quant_config"),
    *("logits_soft_cap", "per_layer_sliding_window", "prefix", "attn_type", "kv_sharing_target_layer_name"),
    *("use_mm_prefix", "mm_prefix_clamp_sliding_window", "attn_backend", "sinks"),
}


def release_objection() -> str | None:
    """Why this release could not run `Backend`, beyond the names that it imports."""
    require_batch_fields(BATCH_FIELDS)
    return (
        subclass_objection(Backend, AttentionBackend)
        or subclass_objection(Impl, AttentionImpl)
        or subclass_objection(Builder, AttentionMetadataBuilder)
    )


@contextmanager
def selecting_attention(config: VllmConfig, objection: str | None, report: Report) -> Iterator[None]:
    """Give one of our backends to each layer built inside this context that it can serve, and stock code to the others.

    vLLM's selector has no fallback from a named backend, and does not see arguments such as ALiBi slopes, so both it
    and the layer's constructor are wrapped. A platform plugin could choose too, but would replace the CUDA platform.
    """
    selection = _Selection(config, objection, report)
    with ExitStack() as wrapped:
        wrapped.enter_context(replaced(selector, "_cached_get_attn_backend", selection.select))
        wrapped.enter_context(replaced(Attention, "__init__", selection.constructor()))
        for kind in _ASK_EARLY:
            wrapped.enter_context(replaced(kind, "__init__", selection.early_constructor(kind)))
        yield
    layers = config.compilation_config.static_forward_context.values()
    for _ in range(sum(map(_attends, layers)) - selection.count):
        report.decide("attention", objection or "the model names its own backend")


class _Selection:
    def __init__(self, config: VllmConfig, objection: str | None, report: Report) -> None:
        self._config, self._objection, self._report = config, objection, report
        self._stock_select = selector._cached_get_attn_backend
        self.count = 0
        self._call: inspect.BoundArguments | None = None  # of `Attention`'s constructor, while that runs
        self._early = self._asked_early = False
        self._fallback: type | None = None

    def early_constructor(self, kind: Any) -> Callable[..., None]:
        stock = kind.__init__

        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            self._early = type(layer) is kind
            stock(layer, *args, **kwargs)

        return init

    def constructor(self) -> Callable[..., None]:
        stock = Attention.__init__
        signature = inspect.signature(stock)

        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            # With no backend given, the layer asks again, and now says all that it needs.
            self._fallback = kwargs.pop("attn_backend", None) if self._asked_early else None
            self._call, self._early, self._asked_early = signature.bind(layer, *args, **kwargs), False, False
            stock(layer, *args, **kwargs)
            self._call = self._fallback = None
            if isinstance(layer, ChunkedLocalAttention) and layer.attn_backend is Backend:
                layer.impl.shape = layer.impl.shape._replace(chunk=layer.attention_chunk_size)

        return init

    def select(self, backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self._early:
            self._asked_early = True
        else:
            self.count += 1
            config, needs = get_current_vllm_config(), attn_selector_config
            reason = (
                self._objection
                or _choice_objection(backend, self._config)
                or objection_of(_config_objection, config)
                or objection_of(_cache_objection, needs)
                or objection_of(_layer_objection, self._call)
                or objection_of(_mask_objection, self._call, needs, config)
            )
            if self._report.decide("attention", reason):
                return RangesBackend if gets_ranges(self._call, needs, config) else _backend_class(needs)
        named = None if is_our_slot(backend) else backend
        return self._fallback or self._stock_select(named, attn_selector_config, *args, **kwargs)


def _backend_class(needs: Any) -> type[Backend]:
    return EncoderBackend if needs.attn_type == AttentionType.ENCODER_ONLY else Backend


def _attends(layer: object) -> bool:
    """Some models bring an attention layer of their own. Experts, mixers and bare caches register in the same place."""
    names = [base.__name__ for base in type(layer).__mro__]
    return "MambaBase" not in names and any(name.endswith("Attention") for name in names)


def _choice_objection(backend: Any, config: VllmConfig) -> str | None:
    if backend is None:
        return None if chosen_for_all_layers(config) else "CUSTOM was asked for in other layers"
    return None if is_our_slot(backend) else f"{backend.name} was asked for"


def _layer_objection(call: inspect.BoundArguments | None) -> str | None:
    # Static-sink and pooled attention rewrite the batch with a stock backend's behaviour in mind.
    if call is None or type(call.arguments["self"]) not in (Attention, *_ASK_EARLY):
        return "not a plain attention layer"
    arguments = dict(call.arguments)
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


def _mask_objection(call: inspect.BoundArguments, needs: Any, config: VllmConfig) -> str | None:
    """For a layer in which queries see other keys than those before them and in their window."""
    chunked = isinstance(call.arguments["self"], ChunkedLocalAttention)
    encoder = needs.attn_type == AttentionType.ENCODER_ONLY
    if not (chunked or encoder or needs.use_mm_prefix):
        return None
    if chunked + encoder + needs.use_mm_prefix + needs.use_non_causal > 1:
        return "two kinds of mask in one layer"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance with a mask that is not plainly causal"
    capability = tuple(current_platform.get_device_capability())
    if chunked:
        return mask_objection(capability)
    if encoder or not gets_ranges(call, needs, config):
        return None
    return mask_objection(capability) or ranges_objection(call, config)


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
    needs = layer._asdict() | {"use_mm_prefix": False}  # That is for `_mask_objection`.
    return ", ".join(_backend_class(layer).validate_configuration(device_capability=capability, **needs)) or None
