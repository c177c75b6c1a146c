"""FP8 checkpoints and caches in a real `Engine`, against Transformers on the weights that they stand for."""

import json

import pytest
import torch
from fp8_formats import FORMATS, ROUNDING, SIZES, quantize_checkpoint
from safetensors.torch import load_file, save_file
from sglang_engine import assert_matches_transformers, running, start_up_line, texts

ALL_TAKEN = (
    "fastbackend took: attention x2, FP8 linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2, "
    "RMSNorm+quantize x4. Left to stock: nothing."
)
# Keys and values this much larger would saturate an FP8 cache that ignored its scales.
GAIN = 1024
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, "weight_scale", (-1, -1), True


def check(engine, reference):
    assert_matches_transformers(engine.call("score", texts(70, 20, 7, seed=0), [4, 9, 6], True), reference, ROUNDING)


def enlarge_keys_and_values(folder, suffix, **more):
    """The model computes the same, since queries and the output projection shrink to match."""
    tensors = load_file(folder / "model.safetensors")
    for layer in range(2):
        prefix = f"model.layers.{layer}.self_attn"
        for projection, gain in dict(q=1 / GAIN, k=GAIN, v=GAIN, o=1 / GAIN).items():
            tensors[f"{prefix}.{projection}_proj.{suffix}"] *= gain
        tensors |= {f"{prefix}.{name}": torch.tensor(value) for name, value in more.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


# SGLang's own Llama loader drops the scales of a checkpoint in blocks.
@pytest.mark.parametrize(
    ("name", "model"), [("fp8 blocks", "qwen3"), ("dynamic", "llama"), ("static", "llama"), ("modelopt", "llama")]
)
def test_checkpoint_matches_transformers(checkpoint, cpu_environment, name, model):
    folder, reference = checkpoint(model, **SIZES)
    quantize_checkpoint(folder, reference, *(FORMATS | {"modelopt": MODELOPT})[name])
    with running(folder, cpu_environment, dtype="bfloat16") as engine:
        assert start_up_line(engine) == ALL_TAKEN
        check(engine, reference)
        launched = engine.call("describe")["launches"]
    # Of a layer's four products, O needs a launch to quantize its input, and so does down unless its scale is fixed.
    assert launched["scaled_gemm"] == (4 if name in ("static", "modelopt") else 2) * launched["quantize"]


def test_fp8_cache_with_the_checkpoints_scales(checkpoint, cpu_environment):
    folder, reference = checkpoint(**SIZES)
    quantize_checkpoint(folder, reference, *FORMATS["fp8 tensors"])
    enlarge_keys_and_values(folder, "weight_scale", **{"k_proj.k_scale": 0.02 * GAIN, "v_proj.v_scale": 0.05 * GAIN})
    with running(folder, cpu_environment, dtype="bfloat16", kv_cache_dtype="fp8_e4m3") as engine:
        assert start_up_line(engine) == ALL_TAKEN
        check(engine, reference)


@pytest.fixture
def unquantized(checkpoint):
    """With weights as small as those of the FP8 checkpoints."""
    folder, reference = checkpoint(**SIZES)
    for name, weight in reference.named_parameters():
        weight.data /= 2 if name.endswith("_proj.weight") else 1
    reference.save_pretrained(folder)
    return folder, reference


def test_quantizing_at_start_without_fusion(unquantized, cpu_environment):
    with running(unquantized[0], cpu_environment, disable="fusion", quantization="fp8") as engine:
        assert start_up_line(engine) == (
            "fastbackend took: attention x2, FP8 linear x8, LM head x1. Left to stock: fusion x1 (FASTBACKEND_DISABLE)."
        )
        check(engine, unquantized[1])


def test_fp8_cache_without_fusion_and_with_scales_from_a_file(unquantized, cpu_environment):
    folder, reference = unquantized
    enlarge_keys_and_values(folder, "weight")
    cache = {"dtype": "float8_e4m3fn", "scaling_factor": {0: {0: 0.02 * GAIN, 1: 0.05 * GAIN}}}
    (scales := folder / "scales.json").write_text(json.dumps({"model_type": "llama", "kv_cache": cache}))
    options = dict(dtype="bfloat16", kv_cache_dtype="fp8_e4m3", quantization_param_path=str(scales))
    with running(folder, cpu_environment, disable="fusion", **options) as engine:
        check(engine, reference)
        assert engine.call("describe")["launches"]["write_kv"]
