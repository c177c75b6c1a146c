"""Hopper GEMM and attention kernels for LLM serving."""

from fastbackend.ops.attention import attention, paged_attention
from fastbackend.ops.cache import rope_write_kv, write_kv
from fastbackend.ops.experts import experts
from fastbackend.ops.invariance import is_batch_invariant, set_batch_invariant
from fastbackend.ops.library import launch_counts
from fastbackend.ops.linear import gated_linear, linear
from fastbackend.ops.norm import add_rms_norm, rms_norm
from fastbackend.ops.packed.weight import PackedWeight, pack_fp4, pack_int4, pack_weight
from fastbackend.ops.plan import AttentionPlan, Mask, plan_attention
from fastbackend.ops.quantize import Quantized, quantize, quantized_rms_norm
from fastbackend.ops.route import route
from fastbackend.ops.scaled_linear import scaled_gated_linear, scaled_linear
from fastbackend.ops.varlen import VarlenPlan, plan_varlen_attention, varlen_attention

__version__ = "0.1.0"

__all__ = [
    "AttentionPlan",
    "Mask",
    "PackedWeight",
    "Quantized",
    "VarlenPlan",
    "add_rms_norm",
    "attention",
    "experts",
    "gated_linear",
    "is_batch_invariant",
    "launch_counts",
    "linear",
    "pack_fp4",
    "pack_int4",
    "pack_weight",
    "paged_attention",
    "plan_attention",
    "plan_varlen_attention",
    "quantize",
    "quantized_rms_norm",
    "rms_norm",
    "rope_write_kv",
    "route",
    "scaled_gated_linear",
    "scaled_linear",
    "set_batch_invariant",
    "varlen_attention",
    "write_kv",
]
