"""The layer of experts that a model's config describes, on one rank."""

import warnings
from typing import Any

from fastbackend.bench.checkpoint import config_field, stored_format
from fastbackend.bench.experts_inputs import SIZE_STEP, LayerShape
from fastbackend.bench.shapes import model_files

# What the families call H, I, E and k. The first that a config has counts.
_NAMES = (
    ("hidden_size",),
    ("moe_intermediate_size", "intermediate_size"),
    ("num_experts", "num_local_experts", "n_routed_experts"),
    ("num_experts_per_tok", "top_k_experts", "experts_per_token"),
)


def experts_shape(model: str, tp: int = 1) -> LayerShape | None:
    """None for a model without routed experts, and with a warning for one whose layer cannot be timed."""
    path = model_files(model)[0]
    if path.suffix == ".safetensors":
        return None
    sizes: list[Any] = [next(filter(None, (config_field(path, name) for name in names)), None) for names in _NAMES]
    hidden, inner, count, k = sizes
    if count is None:
        return None
    if not all(type(size) is int and size > 0 for size in sizes) or k > count:
        reason = "its config does not give their sizes under names that we know"
    elif hidden % SIZE_STEP or inner % (tp * SIZE_STEP):
        reason = f"H = {hidden} and I = {inner} / {tp} are not both multiples of {SIZE_STEP}"
    else:
        return LayerShape(hidden, inner // tp, count, k)
    warnings.warn(f"The experts of {model} are left out, since {reason}: name them with --layers", stacklevel=2)
    return None


def experts_format(model: str) -> str:
    """One of FORMATS. Unlike the model's linear layers, its experts can be in MXFP4."""
    path = model_files(model)[0]
    match None if path.suffix == ".safetensors" else config_field(path, "quantization_config"):
        case {"quant_method": "mxfp4"}:
            return "fp4"
    return stored_format(model).weights
