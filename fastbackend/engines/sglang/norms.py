"""SGLang's RMSNorms, as the shared fusion describes them."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layernorm import Gemma3RMSNorm, GemmaRMSNorm, RMSNorm
from torch import Tensor

from fastbackend import Quantized
from fastbackend.engines.fusion import Norm
from fastbackend.engines.sglang.methods import runs
from fastbackend.engines.sglang.versions import declared_reader


class _Rounded(Quantized):
    @property
    def shape(self) -> torch.Size:
        """Some layers count the tokens between a norm and its reader."""
        return self.values.shape


class _Norm(Norm):
    def run(self, *arguments: Any) -> tuple[Tensor | Quantized, Tensor]:  # type: ignore[override]
        normed, total = super().run(*arguments)
        return _Rounded(*normed) if isinstance(normed, Quantized) else normed, total

    def install(self) -> None:
        stock = self.module.forward
        super().install()
        self.module.forward = partial(self._forward, self.module.forward, stock)

    def _forward(self, ours: Any, stock: Any, *arguments: Any, quant_linear: Any = None, **options: Any) -> Any:
        """SGLang's own norm rounds to FP8 for a reader with a fixed scale. Where ours would not, that one runs."""
        reader = declared_reader(self.module) if quant_linear is None else quant_linear
        if reader is not None and self.reader is None and getattr(reader, "input_scale", None) is not None:
            return stock(*arguments, quant_linear=reader, **options)
        return ours(*arguments, **options)


def describe_norm(module: Any) -> Norm | None:
    if runs(module, GemmaRMSNorm):
        return _Norm(module, len(module.weight), module.variance_epsilon, offset=1.0)
    if runs(module, Gemma3RMSNorm):
        return _Norm(module, len(module.weight), module.eps, offset=1.0)
    if runs(module, RMSNorm) and not (module.variance_size_override or module.cast_x_before_out_mul):
        if module.fp32_residual or module.override_orig_dtype:
            return None
        return _Norm(module, module.hidden_size, module.variance_epsilon, has_weight=module.has_weight, overwrites=True)
    return None
