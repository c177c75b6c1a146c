"""Tells the shared fusion which of SGLang's modules are norms, rotations, activations and linear layers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor, nn

from fastbackend import Quantized
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.fusion import Attention, Engine, Heads, Norm, PlainProjection, Projection, Rope, fuse
from fastbackend.engines.fusion.engine import mrope_rows
from fastbackend.engines.fusion.probe import is_altered
from fastbackend.engines.hooks import replaced
from fastbackend.engines.report import Report
from fastbackend.engines.sglang.experts import runs_our_experts, shared_experts
from fastbackend.engines.sglang.fp8 import activations, is_fp8, operands, scheme_of
from fastbackend.engines.sglang.linear import is_ours
from fastbackend.engines.sglang.methods import runs
from fastbackend.engines.sglang.norms import describe_norm
from fastbackend.engines.sglang.versions import (
    PLAIN_LAYERS,
    PLAIN_MIXTURES,
    PLAIN_SETTINGS,
    SHORTCUTS,
    first_position,
    gathers_inside_linear_layers,
    resolved,
    rope_inside,
    scatters_the_stream,
)
from fastbackend.engines.support import dtype_objection


def take_decoder_layers(modules: list[nn.Module], runner: Any, backend: Any, report: Report) -> None:
    """`backend` is ours, or None."""
    settings = resolved(runner.server_args)
    if objection := _objection(modules, settings) or dtype_objection(runner.dtype):
        report.decide("fusion", objection)
        return
    with _without_shortcuts():
        fuse(modules, _Sglang(runner, settings, backend), report)


def _objection(modules: list[nn.Module], settings: Any) -> str | None:
    # A fused module keeps the projections that it had, so LoRA's wrappers must be in place by now.
    if (settings.enable_lora or settings.lora_paths) and not any(hasattr(module, "base_layer") for module in modules):
        return "LoRA"
    return "sequence parallelism" if gathers_inside_linear_layers(settings) else None


@contextmanager
def _without_shortcuts() -> Iterator[None]:
    """While models are probed, they call their children where on a GPU they would launch a kernel themselves."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Some of their helpers are compiled.
        for home in [module for name, module in sys.modules.items() if name.startswith("sglang.srt.") and module]:
            for name in vars(home).keys() & SHORTCUTS:
                stack.enter_context(replaced(home, name, lambda *_, **__: False))
        yield


class _Batch(NamedTuple):
    """What a probed module is given. One that reads more of the batch, or writes to it, stays stock."""

    forward_mode: Any


class _Fp8Projection(Projection):
    def operands(self) -> E4m3Linear:
        return operands(self.module)

    def activations(self, x: Any) -> Tensor | Quantized:
        return activations(x)

    def multiply(self, x: Quantized, **options: Any) -> Tensor:
        return self.module(x, **options)[0]  # type: ignore[no-any-return]


def _layer_objection(layer: Any) -> str | None:
    if is_altered(layer) or not (runs(layer, ColumnParallelLinear) or runs(layer, RowParallelLinear)):
        return "the linear layer has a hook or a forward of its own"
    if layer.skip_bias_add or getattr(layer, "gather_output", False) or not getattr(layer, "input_is_parallel", True):
        return "the linear layer gathers or splits across ranks, or holds back its bias"
    return None if is_ours(layer) else "the linear layer is stock"


class _Sglang(Engine):
    def __init__(self, runner: Any, settings: Any, backend: Any) -> None:
        self.dtype, self._backend = runner.dtype, backend
        self.compiled = getattr(settings, "enable_torch_compile", False)
        self.arguments = {"forward_batch": _Batch(ForwardMode.EXTEND), "pp_proxy_tensors": None}
        # A drafter may later ask for the stream between any two layers.
        captured = {"layers_to_capture": range(sys.maxsize)} if settings.speculative_algorithm else {}
        self.plain_settings = PLAIN_SETTINGS | captured
        # With stock attention, SGLang may gather a norm's output across GPUs before anything reads it.
        self._norms_feed_directly = backend is not None and not scatters_the_stream(settings)

    def norm(self, module: Any) -> Norm | None:
        return describe_norm(module)

    def rope(self, module: Any) -> Rope | None:
        if not isinstance(module, RotaryEmbedding) or not module.is_neox_style or first_position(module):
            return None
        # Scaled variants such as Llama 3's and YaRN only fill the table differently.
        if runs(module, RotaryEmbedding):
            return Rope(module, module.rotary_dim)
        if runs(module, MRotaryEmbedding) and len(module.mrope_section or ()) == 3 and not module.mrope_interleaved_glm:
            return Rope(module, module.rotary_dim, position_rows=mrope_rows(module))
        return None

    def activation(self, module: Any) -> str | None:
        if runs(module, GeluAndMul) and module.approximate == "tanh":
            return "gelu_tanh"
        return "silu" if runs(module, SiluAndMul) else None

    def projection(self, module: Any) -> Projection | None:
        layer = getattr(module, "base_layer", module)
        if not isinstance(layer, LinearBase):
            return None
        sharded = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
        outputs = layer.output_size_per_partition if sharded else layer.output_size
        kind = _Fp8Projection if is_fp8(layer) else PlainProjection
        return kind(
            module, outputs, True, _layer_objection(layer) if layer is module else "LoRA", bool(scheme_of(layer))
        )

    def heads(self, module: Any) -> Heads | None:
        if isinstance(module, RadixAttention):
            return Heads(module.tp_q_head_num, module.tp_k_head_num, module.qk_head_dim)
        return None

    def attention_objection(self, core: nn.Module) -> str | None:
        if self._backend is None:
            return "attention is stock"
        if not self._backend.keeps_cache:
            return "an encoder keeps no cache"
        return None if runs(core, RadixAttention) else "the attention layer has a forward of its own"

    def inner_mlps(self, module: nn.Module) -> list[nn.Module]:
        return shared_experts(module)

    def rotates_inside(self, core: nn.Module, rope: Rope) -> bool:
        return rope_inside(core, self.dtype) is rope.module

    def core_options(self, module: nn.Module) -> dict[str, Any]:
        return {"sinks": module.sinks} if type(module).__name__ == "GptOssAttention" else {}

    def attend(
        self, attention: Attention, qkv: Tensor, positions: Tensor, table: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        core, batch = attention.core, arguments["forward_batch"]
        q, k, v = attention.split(qkv)
        # A prefill graph captures the write: its padding rows go to slot 0. It breaks only at `core`.
        cache = *self._backend.caches(core), self._backend.slots(batch)
        attention.write(q, k, v, positions, table, *cache, **self._backend.cache_scales[core])
        options = self.core_options(attention.module)
        return core(q.flatten(1), None, None, batch, save_kv_cache=False, **options)  # type: ignore[no-any-return]

    def readers(self, layer: Any) -> dict[nn.Module, nn.Module]:
        known = getattr(layer.forward, "__module__", "") + "." + getattr(layer.forward, "__qualname__", "")
        if self._norms_feed_directly and known in PLAIN_LAYERS and not is_altered(layer):
            readers = {layer.post_attention_layernorm: layer.mlp}
            if isinstance(getattr(layer, "input_layernorm", None), nn.Module):  # EAGLE's first layer has none.
                readers = {layer.input_layernorm: layer.self_attn} | readers
            return {norm: reader for norm, reader in readers.items() if not (is_altered(norm) or is_altered(reader))}
        if self._norms_feed_directly and known in PLAIN_MIXTURES and any(map(runs_our_experts, layer.children())):
            norm, reader = layer.input_layernorm, layer.self_attn
            return {} if any(map(is_altered, (layer, norm, reader))) else {norm: reader}
        return {}
