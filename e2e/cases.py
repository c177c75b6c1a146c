"""The small engines: what each one serves, with which settings, and what it must leave to fastbackend."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import four_bit_formats as four_bits
import fp8_formats
import scenarios
import sglang_checkpoints as sglang
import torch
from checkpoints import write_checkpoint
from environment import ENGINE, SMOLLM2
from experts_checkpoints import (
    write_deepseek_for_sglang,
    write_gpt_oss_in_mxfp4,
    write_llama_4_for_sglang,
    write_mixture,
    write_quantized_mixture,
)
from feature_checkpoints import DRAFT_TOKENS, write_draft_model, write_eagle3, write_twice, write_vision_language
from four_bit_checkpoints import write_four_bit, write_four_bit_with_adapter
from fp8_checkpoints import write_fp8
from lora_adapter import write_adapter
from mask_checkpoints import write_encoder, write_gemma3_with_tower

from fastbackend.compare.engine import fixed_cache_arguments

_UNFUSED = ("attention", "linear")
_BUT_NORMS = (*_UNFUSED, "RoPE+KV write", "gate/up")
_FUSED = (*_BUT_NORMS, "add+RMSNorm")


def _smollm2(folder, device):
    return {"model": SMOLLM2}, SMOLLM2


class Case(NamedTuple):
    write: Callable = _smollm2  # given a folder and a device: the engine's arguments, and where the reference is
    arguments: dict = {}  # noqa: RUF012
    variables: dict = {}  # noqa: RUF012
    scenarios: tuple = scenarios.PLAIN_SCENARIOS
    takes: tuple = _FUSED  # in the start-up line
    leaves: tuple = ()
    all_ours: bool = True  # no stock GEMM or attention may run
    fp8: bool = False
    weights: str | None = None  # in the name of a kernel that must run
    factor: float = 1.5  # our error against that of Transformers at the same precision
    experts: bool = False  # whether our kernels for them must run
    stock_arguments: dict = {}  # noqa: RUF012


def _random(name):
    return partial(write_checkpoint, name)


def _fp8(write, **settings):
    """Transformers' stand-in for FP8 has the finest scales and no FP8 cache, hence the factor."""
    return Case(write, **{"takes": (*_FUSED, "FP8 linear", "RMSNorm+quantize"), "fp8": True, "factor": 2.0} | settings)


def _four_bit(kind, write, **settings):
    defaults = {"takes": (*_FUSED, f"{kind} linear"), "weights": kind.capitalize(), "scenarios": _SHORT}
    return Case(write, **defaults | settings)


def _moe(write, kind="", fused=("RoPE+KV write", "add+RMSNorm"), **settings):
    """`write` may be the name of a family."""
    write = partial(write_mixture, write) if isinstance(write, str) else write
    takes = "attention", "linear", f"{kind} experts x2", "routing x2", *fused
    # The default of vLLM 0.36 would first have to be compiled.
    triton = {"moe_backend": "triton"} if ENGINE == "vllm" and kind in ("", "FP8") else {}
    defaults = {"scenarios": _SHORT, "takes": takes, "experts": True, "stock_arguments": triton}
    return Case(write, **defaults | settings)


def _fp8_moe(form):
    return _moe(partial(write_quantized_mixture, fp8_formats.FORMATS[form]), "FP8", fp8=True, factor=2.0)


_EAGER = {"enforce_eager": True}
_UNCOMPILED = _EAGER if ENGINE == "vllm" else {}
_SHORT = scenarios.prefill, scenarios.decode
_SHARING = {
    "arguments": scenarios.WIDE_BATCHES,
    "scenarios": (*scenarios.PLAIN_SCENARIOS, scenarios.groups_that_share_prefixes),
}
_NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS, "prompt_lookup_min": 1, "prompt_lookup_max": 4}
# vLLM asserts that the whole GPU's free memory grew as it fell asleep, while other engines are starting on it.
_SLEEPING = {
    "arguments": {"enable_sleep_mode": True} | fixed_cache_arguments(6),
    "scenarios": (scenarios.after_reloading, scenarios.after_sleeping),
}
_PACKED = {"FASTBACKEND_PACK": "1"}
_FROM_DUMMIES = {
    "arguments": {"load_format": "dummy"} | (_SLEEPING["arguments"] if ENGINE == "vllm" else {}),
    "scenarios": (scenarios.after_dummy_weights, scenarios.after_sleeping if ENGINE == "vllm" else scenarios.prefill),
}
_OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 2**24},
}
# gloo cannot be captured in a CUDA graph.
_TWO_RANKS = {
    "arguments": _EAGER
    | {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", "disable_custom_all_reduce": True}
    | {"worker_cls": "one_gpu.SharingWorker"},
    "variables": {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_MQ_MAX_CHUNK_BYTES_MB": "1"},
    "scenarios": _SHORT,
}

# In the order in which they start. SmolLM2's 30 layers take longest to compile.
_CASES = {
    "smollm2": Case(**_SHARING),
    "packed": Case(variables=_PACKED, scenarios=_SHORT),
    "ngram": Case(arguments={"speculative_config": _NGRAM}, scenarios=(scenarios.speculative_decode,)),
    "invariant": Case(variables={"VLLM_BATCH_INVARIANT": "1"}, scenarios=(scenarios.alone_and_among_others,)),
    "fp8-online": _fp8(
        _smollm2, arguments={"quantization": "fp8", "kv_cache_dtype": "fp8" if ENGINE == "vllm" else "fp8_e4m3"}
    ),
    # vLLM's default kernel for the recurrent layer is FlashInfer's, which would have to be compiled.
    "qwen3.5": Case(
        _random("qwen3.5"),
        _EAGER | {"gdn_prefill_backend": "triton", "enable_prefix_caching": False},
        {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"},  # Tuning those kernels takes minutes.
        scenarios=_SHORT,
        takes=_BUT_NORMS,
        leaves=("recurrent mixer x1",),
        factor=3.0,  # Transformers runs the recurrence in fp32, and vLLM in bf16.
        all_ours=False,
    ),
    "draft-model": Case(write_draft_model, scenarios=(scenarios.drafted_decode,), takes=(*_FUSED, "attention x4")),
    "eagle3": Case(write_eagle3, scenarios=(scenarios.drafted_decode,), takes=(*_FUSED, "attention x9")),
    "lora": Case(lambda folder, device: write_adapter(folder), takes=(*_UNFUSED, "RoPE+KV write")),
    **{f"fp8-{form}": _fp8(partial(write_fp8, form, None)) for form in ("tensors", "static", "channels")},
    "fp8-blocks": _fp8(partial(write_fp8, "blocks", "qwen3")),  # SmolLM2's sizes are not multiples of 128.
    "fp8-modelopt": _fp8(partial(write_fp8, "modelopt", "llama-small")),
    # vLLM rotates with a GEMM of its own.
    "fp8-rotated": _fp8(
        partial(write_fp8, "rotated", "llama-small"), takes=("attention", "FP8 linear"), all_ours=False
    ),
    "fp8_per_tensor": _fp8(_random("gemma3"), arguments={"quantization": "fp8_per_tensor"}),
    "fp8_per_channel": _fp8(_random("phi3"), arguments={"quantization": "fp8_per_channel"}),
    "fp8_per_block": _fp8(_random("qwen3"), arguments={"quantization": "fp8_per_block"}),
    "reload": Case(partial(write_twice, _random("qwen3")), **_SLEEPING),
    "fp8-reload": _fp8(partial(write_twice, partial(write_fp8, "channels", "llama-small")), **_SLEEPING),
    # SmolLM2's hidden size holds groups of up to 64. Its 30 layers take long to compile.
    "awq": _four_bit(
        "INT4", partial(write_four_bit, four_bits.awq(64), None, dtype=torch.float16), arguments=_UNCOMPILED
    ),
    "gptq-lora": _four_bit(
        "INT4",
        partial(write_four_bit_with_adapter, four_bits.gptq(32)),
        arguments=_EAGER,
        takes=("attention", "INT4 linear", "RoPE+KV write"),
    ),
    "nvfp4": _four_bit("FP4", partial(write_four_bit, four_bits.NVFP4, None), arguments=_UNCOMPILED),
    "mxfp4": _four_bit("FP4", partial(write_four_bit, four_bits.MXFP4, None), arguments=_EAGER),
    # A shape that Machete takes.
    "w4a16": _four_bit("INT4", partial(write_four_bit, four_bits.w4a16(128), "llama-small")),
    "w4a16-reload": _four_bit(
        "INT4",
        partial(write_twice, partial(write_four_bit, four_bits.w4a16(128, symmetric=False), "qwen3")),
        **_SLEEPING,
    ),
    "tp2": Case(_random("llama-small"), **_TWO_RANKS, takes=_BUT_NORMS),
    "fp8-tp2": _fp8(partial(write_fp8, "channels", "qwen3"), **_TWO_RANKS, takes=(*_BUT_NORMS, "FP8 linear")),
    **{name: Case(_random(name), **_SHARING) for name in ("llama", "qwen3")},
    **{name: Case(_random(name)) for name in ("mistral", "phi3", "qwen2.5", "gemma2", "gemma3")},
    "gemma4": Case(_random("gemma4"), takes=_BUT_NORMS),
    "offloading": Case(
        _random("llama-small"),
        _EAGER | {"kv_transfer_config": _OFFLOADING},
        scenarios=(scenarios.from_offloaded_cache,),
    ),
    "packed-reload": Case(partial(write_twice, _random("llama-small")), variables=_PACKED, **_FROM_DUMMIES),
    "packed-lora": Case(
        lambda folder, device: write_adapter(folder), _EAGER, _PACKED, _SHORT, takes=(*_UNFUSED, "RoPE+KV write")
    ),
    "moe-qwen3": _moe("qwen3"),
    "moe-gpt-oss": _moe(write_gpt_oss_in_mxfp4, "FP4", weights="Fp4"),
    "moe-fp8-blocks": _fp8_moe("fp8 blocks"),
    "moe-mixtral": _moe("mixtral", arguments=_UNCOMPILED),
    "moe-qwen3.5": _moe("qwen3.5", fused=("RoPE+KV write",), arguments=_UNCOMPILED),
    "moe-llama4": _moe("llama4", fused=("add+RMSNorm", "gate/up+SiLU x2")),
    # Without latent attention, which is stock's.
    "moe-deepseek": _moe("deepseek", fused=("gate/up+SiLU x2",), variables={"VLLM_MLA_DISABLE": "1"}),
    "moe-fp8-channels": _fp8_moe("dynamic"),
    "moe-awq": _moe(
        partial(write_quantized_mixture, four_bits.awq(128)), "INT4", weights="Int4", arguments=_UNCOMPILED
    ),
    "moe-gpt-oss-reload": _moe(partial(write_twice, write_gpt_oss_in_mxfp4), "FP4", weights="Fp4", **_SLEEPING),
    "moe-packed-reload": _moe(
        partial(write_twice, partial(write_mixture, "qwen3")),
        "packed",
        variables=_PACKED,
        weights="Lossless",
        **_FROM_DUMMIES,
    ),
    "moe-tp2": _moe("qwen3", fused=("RoPE+KV write",), **_TWO_RANKS),
    "moe-ep2": _moe(
        "qwen3",
        fused=("RoPE+KV write",),
        **_TWO_RANKS | {"arguments": _TWO_RANKS["arguments"] | {"enable_expert_parallel": True}},
    ),
    "embeddings": Case(arguments=_EAGER | {"runner": "pooling"}, scenarios=(scenarios.embed,)),
}
_FP8_CACHE = {"kv_cache_dtype": "fp8"}
_ENCODER = {"scenarios": (scenarios.embed,), "takes": ("attention x2", "linear"), "all_ours": False}
_CASES |= {
    # Transformers always scales the queries of a layer without RoPE, and vLLM by itself only in a long context.
    "llama4": Case(
        _random("llama4"),
        {"override_generation_config": {"attn_temperature_tuning": True}},
        takes=(*_FUSED, "attention x2"),
    ),
    "phi3-96": Case(_random("phi3-96")),
    "gemma3-images": Case(
        write_gemma3_with_tower,
        scenarios=(scenarios.with_an_image, scenarios.decode),
        takes=(*_FUSED, "vision attention x2"),
        all_ours=False,
    ),
    "gemma3-text-only": Case(write_gemma3_with_tower, {"language_model_only": True}, scenarios=_SHORT),
    "vision-tower": Case(
        write_vision_language,
        scenarios=(scenarios.with_an_image,),
        takes=(*_FUSED, "vision attention x2"),
        all_ours=False,
    ),
    **{name: Case(partial(write_encoder, name), **_ENCODER) for name in ("bert", "modernbert")},
    "gemma3-fp8-cache": Case(_random("gemma3"), _FP8_CACHE, fp8=True, factor=2.0),
    "qwen3.5-fp8-cache": _CASES["qwen3.5"]._replace(arguments=_CASES["qwen3.5"].arguments | _FP8_CACHE, fp8=True),
}
# SGLang ignores Mistral's window, so that stock itself would fail there.
_IN_SGLANG = (
    *("smollm2", "fp8-online", "fp8-tensors", "fp8-static", "fp8-channels", "fp8-blocks"),
    *("awq", "nvfp4", "w4a16"),
    *("llama", "qwen2.5", "qwen3", "gemma2", "gemma3"),
    *("packed", "packed-reload"),
)
# With drafts, the LM head is stock's.
_DRAFTED = {"scenarios": (scenarios.drafts_on_shared_prefixes,), "all_ours": False}
_SGLANG_ATTENTION = {
    "eagle-tree": Case(partial(sglang.write_eagle, 4, 8), **_DRAFTED),
    "eagle-chain": Case(partial(sglang.write_eagle, 1, 4), **_DRAFTED),
    "standalone": Case(sglang.write_own_drafter, **_DRAFTED),
    "llama4": Case(sglang.write_llama_4, takes=("attention x4", "linear")),
    "bert": _CASES["bert"]._replace(write=sglang.write_bert),
    "gemma3-fp8-cache": _CASES["gemma3-fp8-cache"]._replace(arguments={"kv_cache_dtype": "fp8_e4m3"}),
    "gemma3-images": _CASES["gemma3-images"]._replace(write=sglang.write_gemma3_with_images),
    "vision-tower": _CASES["vision-tower"]._replace(write=sglang.write_qwen3_with_images),
}
CASES = _CASES if ENGINE == "vllm" else {name: _CASES[name] for name in _IN_SGLANG}
if ENGINE == "sglang":
    CASES |= _SGLANG_ATTENTION
    CASES |= {name: _CASES[name] for name in ("moe-qwen3", "moe-gpt-oss", "moe-mixtral", "moe-awq")}
    CASES |= {name: _CASES[name] for name in ("moe-fp8-blocks", "moe-fp8-channels", "moe-packed-reload")}
    # In graphs, these three run their shared expert on another stream than the routed ones.
    CASES["moe-qwen2"] = _moe("qwen2", fused=("RoPE+KV write", "gate/up+SiLU x2"), all_ours=False)
    CASES["moe-llama4"] = _CASES["moe-llama4"]._replace(write=write_llama_4_for_sglang)
    CASES["moe-deepseek"] = _moe(
        write_deepseek_for_sglang,
        variables={"FASTBACKEND_DISABLE": "attention"},  # which is latent
        takes=("linear", "experts x2", "routing x2"),
        all_ours=False,
    )


def present(*names):
    """Those of these cases that this engine has."""
    return [name for name in names if _CASES[name] and name in CASES]
