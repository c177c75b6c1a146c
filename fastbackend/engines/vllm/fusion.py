"""Tells the shared fusion which of vLLM's modules are norms, rotations, activations and linear layers."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.layers import attention as stock_attention
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.rotary_embedding import (
    MRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)

from fastbackend import Quantized
from fastbackend.engines.e4m3 import E4m3Linear
from fastbackend.engines.four_bit.layers import FourBitMethod, verdict_of
from fastbackend.engines.fusion import Attention, Engine, Heads, Norm, PlainProjection, Projection, Rope, fuse
from fastbackend.engines.fusion.engine import mrope_rows
from fastbackend.engines.fusion.probe import is_altered
from fastbackend.engines.hooks import hook_objection
from fastbackend.engines.report import Report
from fastbackend.engines.vllm.experts import runs_our_experts
from fastbackend.engines.vllm.fp8 import kernel_of, kernels_in, method_objection
from fastbackend.engines.vllm.linear import LinearMethod, weights_objection

_FORWARDS = "forward", "forward_native", "forward_cuda"
# Adds only a gather of inputs that are narrower than the weight, and we take no norm that gets those.
_SHARDING_MIXIN = "vllm.model_executor.models.transformers.fusers.rms_norm", "TPAwareNormMixin"

objection = weights_objection


def building(config: VllmConfig, objection: str | None) -> AbstractContextManager[None]:
    return nullcontext()


def take(modules: list[nn.Module], config: VllmConfig, objection: str | None, report: Report) -> None:
    if objection:
        report.decide("fusion", objection)
    else:
        fuse(modules, _Vllm(config), report)


def _runs(module: nn.Module, known: type) -> bool:
    """Whether it is a `known`, or of a subclass that leaves every `forward` as it is."""
    added = (cls for cls in type(module).__mro__ if cls not in known.__mro__)
    others = (cls for cls in added if (cls.__module__, cls.__name__) != _SHARDING_MIXIN)
    return isinstance(module, known) and not any(name in vars(cls) for cls in others for name in _FORWARDS)


@dataclass(frozen=True)
class _Fp8Projection(Projection):
    kernel: Any = None
    sums_ranks: bool = False

    def follow_gemm(self) -> None:
        self.kernel.after_gemm = self.kernel.static or self.kernel.block  # Otherwise `quantize` runs in between.

    def operands(self) -> E4m3Linear:
        return self.kernel.operands(self.module)  # type: ignore[no-any-return]

    def activations(self, x: Any) -> Tensor | Quantized:
        return self.kernel.activations(self.module, x)  # type: ignore[no-any-return]

    def multiply(self, x: Quantized, **options: Any) -> Tensor:
        if not self.sums_ranks:
            return self.operands().linear(x, self.module.bias)
        config = self.kernel.config
        return self(QuantizedActivation(*x, config.input_dtype, x.values.shape, config.activation_quant_key))


def _layer_objection(layer: Any) -> str | None:
    if is_altered(layer) or not any(
        _runs(layer, c) for c in (ColumnParallelLinear, RowParallelLinear, ReplicatedLinear)
    ):
        return "the linear layer has a hook or a forward of its own"
    regroups = getattr(layer, "gather_output", False) or not getattr(layer, "input_is_parallel", True)
    if layer.skip_bias_add or (regroups and layer.tp_size > 1):
        return "the linear layer gathers or splits across ranks, or holds back its bias"
    if kernel := kernel_of(layer):
        return method_objection(layer, kernel)
    if type(layer.quant_method) is LinearMethod or isinstance(layer.quant_method, FourBitMethod):
        return None
    if (verdict := verdict_of(layer)) and not verdict.objection:
        return f"{type(layer.quant_method).__name__} does more than multiply"
    return "the linear layer is stock"


class _Vllm(Engine):
    plain_settings = {"use_fused_qk_norm_rope_gate": False, "use_fused_output_gate": False}  # noqa: RUF012

    def __init__(self, config: VllmConfig) -> None:
        self.dtype = config.model_config.dtype
        self._config = config
        compilation = config.compilation_config
        self.compiled = compilation.mode != CompilationMode.NONE and compilation.backend != "eager"
        # On its own, so that a release in which our attention cannot run keeps the other fusions.
        self._missing = hook_objection(f"{__package__}.rope_attention")
        if self._missing is None:
            from fastbackend.engines.vllm import rope_attention

            self._rope_attention = rope_attention

    def norm(self, module: Any) -> Norm | None:
        if _runs(module, GemmaRMSNorm):
            return Norm(module, len(module.weight), module.variance_epsilon, offset=1.0)
        if _runs(module, RMSNorm) and module.variance_size_override is None:
            # Only vLLM's CUDA kernel does. Under the others a model may still hold the inputs, as EAGLE-3's taps do.
            providers = self._config.kernel_config.ir_op_priority.fused_add_rms_norm
            overwrites = providers[:1] == ["vllm_c"] and not envs.VLLM_BATCH_INVARIANT
            size, eps = module.hidden_size, module.variance_epsilon
            return Norm(module, size, eps, has_weight=module.has_weight, overwrites=overwrites)
        return None

    def norms_objection(self) -> str | None:
        passes = self._config.compilation_config.pass_config
        parallel = self.compiled and self._config.parallel_config.tensor_parallel_size > 1
        if parallel and (passes.fuse_allreduce_rms or getattr(passes, "enable_sp", False)):
            return "vLLM fuses them with the all-reduce of tensor parallelism"
        return None

    def rope(self, module: Any) -> Rope | None:
        if _runs(module, Phi3LongRoPEScaledRotaryEmbedding):
            first_row = module.original_max_position_embeddings if module.use_long_rope else 0
            return Rope(module, module.rotary_dim, "long_short_cos_sin_cache", first_row)
        # Scaled variants such as Llama 3's and YaRN only fill the table differently.
        if _runs(module, RotaryEmbedding) and module.is_neox_style:
            return Rope(module, module.rotary_dim)
        if _runs(module, MRotaryEmbedding) and module.is_neox_style and len(module.mrope_section or ()) == 3:
            return Rope(module, module.rotary_dim, position_rows=mrope_rows(module))
        return None

    def activation(self, module: Any) -> str | None:
        if _runs(module, GeluAndMul) and module.approximate == "tanh":
            return "gelu_tanh"
        return "silu" if _runs(module, SiluAndMul) else None

    def projection(self, module: Any) -> Projection | None:
        layer = getattr(module, "base_layer", None) if isinstance(module, BaseLayerWithLoRA) else module
        if not isinstance(layer, LinearBase):
            return None
        sharded = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
        outputs = layer.output_size_per_partition if sharded else layer.output_size
        fields = module, outputs, layer.return_bias, _layer_objection(layer) if layer is module else "LoRA"
        if kernel := kernel_of(layer):
            return _Fp8Projection(*fields, True, kernel, isinstance(layer, RowParallelLinear) and layer.tp_size > 1)
        verdict = verdict_of(layer)
        weight_only = any(isinstance(found, MPLinearKernel) for found in kernels_in(layer))
        weight_only |= verdict is not None and not verdict.objection
        unquantized = isinstance(layer.quant_method, UnquantizedLinearMethod)
        return PlainProjection(*fields, not weight_only and not unquantized)

    def heads(self, module: Any) -> Heads | None:
        if isinstance(module, stock_attention.Attention):
            return Heads(module.num_heads, module.num_kv_heads, module.head_size)
        return (
            Heads(module.num_heads, 1, module.head_size) if isinstance(module, stock_attention.MLAAttention) else None
        )

    def attends(self, module: Any) -> bool:
        # Up to 0.29, Transformers' attention modules are handed vLLM's layers at each call.
        handed = getattr(getattr(module, "config", None), "_attn_implementation", None) == "vllm"
        named = type(module).__name__.endswith("Attention") and hasattr(module, "layer_idx")
        return (handed and named) or super().attends(module)

    def inner_mlps(self, module: nn.Module) -> list[nn.Module]:
        shared: list[Any] = [runner.shared_experts for runner in filter(runs_our_experts, module.modules())]
        return [experts._layer for experts in shared if experts is not None]

    def attention_objection(self, core: nn.Module) -> str | None:
        objection = self._missing or self._rope_attention.layer_objection(core)
        return objection or (None if _runs(core, stock_attention.Attention) else "attention has a forward of its own")

    def adopt(self, attention: Attention) -> None:
        attention.core.fastbackend = attention
        self._rope_attention.split_graph_like_attention(self._config.compilation_config)

    def attend(
        self, attention: Attention, qkv: Tensor, positions: Tensor, table: Tensor, arguments: dict[str, Any]
    ) -> Tensor | Quantized:
        return self._rope_attention.attend(attention, qkv, positions, table)
