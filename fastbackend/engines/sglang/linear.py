"""Picks the linear layers and LM heads that we take, and runs the unquantized ones on `linear`."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from torch import Tensor, nn

from fastbackend import linear
from fastbackend.engines.four_bit.layers import FourBitMethod, verdict_of
from fastbackend.engines.held import weight_of
from fastbackend.engines.modules import weight_objection
from fastbackend.engines.packing.stand_in import is_stand_in
from fastbackend.engines.report import Report
from fastbackend.engines.sglang.fp8 import fp8_objection, is_fp8, scheme_of, take_fp8
from fastbackend.engines.sglang.methods import is_stock
from fastbackend.engines.sglang.versions import resolved, wants_fp32_logits


# Only the layer's method is replaced. Collectives and LoRA are in the code around it, and keep working.
class LinearMethod(UnquantizedLinearMethod):
    after_gemm = False  # True in a down projection behind a fused gate

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply_into(layer, x, None, bias)

    def apply_into(self, layer: Any, x: Tensor, output: Tensor | None, bias: Tensor | None = None) -> Tensor:
        weight = weight_of(layer)
        return linear(x.contiguous(), weight, bias, out=output, constant_weight=True, after_gemm=self.after_gemm)


# SGLang multiplies by a head's weight itself, unless the method has a class name that it does not know.
class HeadMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight_of(layer)
        return linear(x.to(weight.dtype).contiguous(), weight, bias, constant_weight=True, after_gemm=False)


_REPLACEMENTS = {UnquantizedLinearMethod: LinearMethod, UnquantizedEmbeddingMethod: HeadMethod}


def take_linear_layers(
    modules: list[nn.Module], runner: Any, capability: tuple[int, int], objection: str | None, report: Report
) -> None:
    # A model with tied weights and no head of its own multiplies by the embedding layer.
    has_head = any(isinstance(module, ParallelLMHead) for module in modules)
    processors = [module for module in modules if isinstance(module, LogitsProcessor)]
    head = VocabParallelEmbedding if processors and not has_head else ParallelLMHead
    head_objection = objection or _head_objection(processors, resolved(runner.server_args))
    kinds: list[tuple[str, Any, str | None]] = [("linear", LinearBase, objection), ("LM head", head, head_objection)]
    for kind, layer_class, reason in kinds:
        for layer in (module for module in modules if isinstance(module, layer_class)):
            if scheme_of(layer):
                if report.decide(f"FP8 {kind}", reason or fp8_objection(layer, capability)):
                    take_fp8(layer)
            elif verdict := verdict_of(layer):
                verdict.count_in(report)
            elif report.decide(kind, reason or _layer_objection(layer)):
                layer.quant_method = _REPLACEMENTS[type(layer.quant_method)]()
    # Gemma 3's head is torch's embedding layer, which has no method until it is given ours.
    for layer in {getattr(module, "lm_head", None) for module in modules}:
        bare = isinstance(layer, nn.Embedding) and not hasattr(layer, "quant_method")
        if layer is not None and bare and report.decide("LM head", head_objection or _weight_objection(layer)):
            layer.quant_method = HeadMethod()


def plain_objection(runner: Any, model: nn.Module, layer: Any) -> str | None:
    """Why `take_linear_layers` will leave this unquantized layer to stock code."""
    if isinstance(layer, LinearBase):
        return _layer_objection(layer)
    processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
    return _head_objection(processors, resolved(runner.server_args)) or _layer_objection(layer)


def is_ours(layer: Any) -> bool:
    return isinstance(layer.quant_method, LinearMethod | FourBitMethod) or is_fp8(layer)


def _head_objection(processors: list[Any], settings: Any) -> str | None:
    if any(map(wants_fp32_logits, processors)):
        return "logits are computed in fp32"
    return "a drafter would take it for a quantized head" if settings.speculative_algorithm else None


def _layer_objection(layer: Any) -> str | None:
    if type(layer.quant_method) not in _REPLACEMENTS:
        return f"run by {type(layer.quant_method).__name__}"
    if not is_stock(layer.quant_method, "apply"):
        return "another plugin has changed its method"
    return _weight_objection(layer)


def _weight_objection(layer: Any) -> str | None:
    if objection := weight_objection(layer):
        return objection
    # torchao quantizes a weight in place, and leaves the layer its method.
    kind = Tensor if is_stand_in(layer.weight) else type(layer.weight.data)
    return None if kind is Tensor else f"the weight is a {kind.__name__}"
