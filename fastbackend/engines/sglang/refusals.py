"""Stops an engine whose attention we cannot serve, and names the flag to change.

SGLang has one attention backend for all layers, and lays out its cache for it, so no layer can go to stock code alone.
"""

from typing import Any, NoReturn

import torch

from fastbackend.engines.parts import DISABLE
from fastbackend.engines.sglang.speculation import ALGORITHMS, Speculation
from fastbackend.engines.sglang.versions import (
    PLAIN_ATTENTION,
    UNSERVED_MODES,
    UNSERVED_WITH_DRAFTS,
    first_flag,
    plans_on_a_stream,
    resolved,
)
from fastbackend.engines.support import (
    MAX_REQUESTS,
    dtype_objection,
    e4m3_cache_objection,
    e4m3_objection,
    head_size_objection,
    mask_objection,
)

_MAX_TREE = 64


def refuse(what: str, remedy: str | None = None) -> NoReturn:
    stock = f"set {DISABLE}=attention to keep only the linear layers and fusions"
    raise ValueError(f"fastbackend cannot serve {what}: {f'{remedy}, or {stock}' if remedy else stock}")


def refuse_settings(settings: Any) -> None:
    """`settings` are the engine's arguments with their defaults filled in."""
    if flag := first_flag(settings, UNSERVED_MODES):
        refuse(flag, "drop that flag")
    if settings.speculative_algorithm:
        _refuse_speculation(settings)
    if settings.page_size < 16 or settings.page_size.bit_count() != 1:
        refuse(f"pages of {settings.page_size} tokens", "set --page-size to a power of two from 16")
    if settings.kv_cache_dtype not in ("auto", "bf16", "bfloat16", "fp8_e4m3"):
        refuse(f"a KV cache of {settings.kv_cache_dtype}", "set --kv-cache-dtype to auto or fp8_e4m3")
    if (graphs := settings.cuda_graph_config.prefill.backend) not in ("breakable", "disabled"):
        refuse(f"{graphs} graphs for prefill", "set --cuda-graph-backend-prefill to breakable or disabled")


def _refuse_speculation(settings: Any) -> None:
    if settings.speculative_algorithm not in ALGORITHMS:
        algorithms = ", ".join(ALGORITHMS)
        refuse(f"drafts by {settings.speculative_algorithm}", f"set --speculative-algorithm to one of {algorithms}")
    if flag := first_flag(settings, UNSERVED_WITH_DRAFTS):
        refuse(f"speculative decoding with {flag}", "drop that flag")
    if plans_on_a_stream():  # A step would overwrite the buffers that the one before it still reads.
        refuse("speculative decoding that plans on a second stream", "unset SGLANG_ENABLE_OVERLAP_PLAN_STREAM")


def refuse_trees(speculation: Speculation, runner: Any, capability: tuple[int, int]) -> None:
    if not speculation.is_tree:
        return
    if objection := mask_objection(capability):
        refuse(f"trees of drafts ({objection})", "use a draft model with --speculative-eagle-topk 1")
    if speculation.tokens > _MAX_TREE:
        refuse(f"trees of {speculation.tokens} tokens", f"set --speculative-num-draft-tokens to at most {_MAX_TREE}")
    requests, most = runner.req_to_token_pool.size, MAX_REQUESTS // speculation.branches
    if runner.is_draft_worker and requests >= most:
        refuse(f"{requests} requests of {speculation.branches} branches", f"set --max-running-requests below {most}")


def refuse_options(options: dict[str, Any]) -> None:
    if options and (unknown := [name for name, value in options.items() if value is not None]):
        refuse(f"attention with {', '.join(unknown)}")


def is_encoder(runner: Any, layers: list[Any]) -> bool:
    return bool(layers) and not runner.is_generation and not any(map(_is_causal, layers))


def refuse_encoder(runner: Any, layers: list[Any], capability: tuple[int, int]) -> None:
    _refuse_layers(runner, layers, capability)
    settings = resolved(runner.server_args)
    # A token's keys depend on the tokens after it, so neither those of another prompt nor of a part will do.
    if not settings.disable_radix_cache or (settings.chunked_prefill_size or 0) > 0:
        refuse("an encoder's prompts in parts", "pass --disable-radix-cache and --chunked-prefill-size -1")


def refuse_model(runner: Any, layers: list[Any], capability: tuple[int, int]) -> None:
    if others := [layer.layer_id for layer in layers if not _is_causal(layer)]:
        refuse(f"attention layer {others[0]} (it is not causal)")
    _refuse_layers(runner, layers, capability)
    if runner.req_to_token_pool.size >= MAX_REQUESTS:
        refuse(f"{runner.req_to_token_pool.size} requests", f"set --max-running-requests below {MAX_REQUESTS}")
    if objection := _cache_dtype_objection(runner, layers, capability):
        # With auto, a checkpoint can ask for an FP8 cache.
        remedy = "bfloat16" if runner.dtype == torch.bfloat16 else "auto"
        refuse(f"a KV cache of {runner.kv_cache_dtype} ({objection})", f"set --kv-cache-dtype to {remedy}")
    _refuse_pool(runner.token_to_kv_pool, runner)


def _is_causal(layer: Any) -> bool:
    return bool(layer.attn_type.value == "decoder")


def _refuse_layers(runner: Any, layers: list[Any], capability: tuple[int, int]) -> None:
    if objection := dtype_objection(runner.dtype):
        refuse(f"this model ({objection})", "set --dtype to bfloat16 or float16")
    if not layers:
        refuse("this model (it has no attention layers)")
    for layer in layers:
        if objection := _layer_objection(layer, capability) or head_size_objection(layer.qk_head_dim, capability):
            refuse(f"attention layer {layer.layer_id} ({objection})")


def _layer_objection(layer: Any, capability: tuple[int, int]) -> str | None:
    if layer.qk_head_dim != layer.v_head_dim:
        return "keys and values differ in size"
    if getattr(layer, "use_irope", False) and (objection := mask_objection(capability)):
        return objection
    unusual = [name for name, plain in PLAIN_ATTENTION.items() if getattr(layer, name, plain) != plain]
    return f"it sets {', '.join(unusual)}" if unusual else None


def _cache_dtype_objection(runner: Any, layers: list[Any], capability: tuple[int, int]) -> str | None:
    if runner.kv_cache_dtype != torch.float8_e4m3fn:
        return None if runner.kv_cache_dtype == runner.dtype else f"the model is {runner.dtype}"
    by_layer = (e4m3_cache_objection(layer.qk_head_dim) for layer in layers)
    return e4m3_objection(capability) or next(filter(None, by_layer), None)


def _refuse_pool(pool: Any, runner: Any) -> None:
    if runner.is_hybrid_swa:
        refuse("a second pool for sliding-window layers", "pass --disable-hybrid-swa-memory")
    # By name: subclasses store other things, and the arguments are checked in processes that import no pool.
    if type(pool).__name__ != "MHATokenToKVPool":
        refuse(f"this model's cache ({type(pool).__name__})")
    if pool.kv_cache_layout != "nhd":
        refuse(f"the cache layout {pool.kv_cache_layout}", "unset SGLANG_USE_HND_KVCACHE")
