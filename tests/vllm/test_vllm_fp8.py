"""FP8 checkpoints and caches through the plugin, against Transformers on the weights that they stand for."""

from unittest.mock import Mock

import pytest
import torch
from fp8_formats import BY_CHANNEL, FORMATS, ROUNDING, SIZES, compressed, quantize_checkpoint
from test_vllm_compile import inductor_cache, start_compiled  # noqa: F401
from torch._inductor import metrics
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_engine import assert_matches_transformers, start

from fastbackend.engines import e4m3
from fastbackend.ops import reference


@pytest.fixture(autouse=True)
def stock_kernels_of_a_hopper(monkeypatch, vllm_process):
    """vLLM asks its compiled library whether to scale by token, and has it round merged weights to one scale."""
    from vllm import _custom_ops

    def quantize_tensor(x, scale):
        return reference.quantize(x, x.float().abs().max().view(1) / 448 if scale is None else scale)

    if not torch.cuda.is_available():
        monkeypatch.setattr(fp8, "cutlass_fp8_supported", lambda: True)
        monkeypatch.setattr(online, "cutlass_fp8_supported", lambda: True)
        # vLLM 0.35 has asked already, as it defined this class.
        method = online.Fp8PerTensorOnlineLinearMethod
        monkeypatch.setattr(method, "activation_quant_key", kFp8DynamicTokenSym, raising=False)
        monkeypatch.setattr(_custom_ops, "scaled_fp8_quant", quantize_tensor)


def quantized(checkpoint, *scheme, **changes):
    folder = checkpoint(**SIZES, **changes)
    quantize_checkpoint(folder, checkpoint.reference, *scheme)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoint_matches_transformers(checkpoint, log_lines, name):
    worker = start(quantized(checkpoint, *FORMATS[name]))
    assert log_lines == [
        "fastbackend took: attention x2, FP8 linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2, "
        "RMSNorm+quantize x4. Left to stock: nothing."
    ]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


@pytest.mark.parametrize(("name", "apart"), [("static", False), ("dynamic", True)])
def test_only_scales_that_depend_on_the_whole_row_need_a_launch_of_their_own(checkpoint, monkeypatch, name, apart):
    worker, quantize = start(quantized(checkpoint, *FORMATS[name])), Mock(wraps=e4m3.quantize)
    monkeypatch.setattr(e4m3, "quantize", quantize)
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)
    assert quantize.called == apart


def test_fused_attention_keeps_its_biases(checkpoint, log_lines):
    worker = start(quantized(checkpoint, *FORMATS["dynamic"], attention_bias=True))
    assert "RMSNorm+quantize x4" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


@pytest.mark.parametrize("name", ["static", "dynamic"])
@pytest.mark.parametrize(("model_type", "quantizing_norms"), [("mistral", 4), ("qwen3", 2)])
def test_other_architectures(checkpoint, log_lines, model_type, quantizing_norms, name):
    worker = start(quantized(checkpoint, *FORMATS[name], model_type=model_type))
    assert f"RMSNorm+quantize x{quantizing_norms}" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


def test_a_norm_whose_output_is_scaled_does_not_quantize(checkpoint, log_lines):
    adaptive = dict(model_type="mistral", ada_rms_norm_t_cond=True, ada_rms_norm_t_cond_dim=32)
    start(quantized(checkpoint, *FORMATS["dynamic"], **adaptive), load_format="dummy")
    assert "gate/up+SiLU x2, RMSNorm+quantize x2" in log_lines[0]


def test_weights_quantized_while_loading(checkpoint, log_lines):
    folder = checkpoint(**SIZES)
    # Weights of the size that `quantize_checkpoint` gives, which e4m3 holds exactly. Merged projections share a scale.
    for layer in checkpoint.reference.model.layers:
        q, k, v, o = (getattr(layer.self_attn, f"{name}_proj") for name in "qkvo")
        for merged in (q, k, v), (o,), (layer.mlp.gate_proj, layer.mlp.up_proj), (layer.mlp.down_proj,):
            scale = max(part.weight.data.abs().max() for part in merged) / 448
            for part in merged:
                part.weight.data = (part.weight.data / scale).to(torch.float8_e4m3fn).float() * scale / 2
    checkpoint.reference.save_pretrained(folder)
    worker = start(folder, quantization="fp8")
    assert "FP8 linear x8" in log_lines[0] and "Left to stock: nothing" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


def test_without_fusion(checkpoint, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_matches_transformers(start(quantized(checkpoint, *FORMATS["dynamic"])), checkpoint.reference, ROUNDING)


@pytest.mark.parametrize("name", ["fp8 blocks", "static"])
def test_inductor_adds_only_the_embedding(checkpoint, name):
    metrics.reset()
    worker = start_compiled(quantized(checkpoint, *FORMATS[name]))
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)
    assert metrics.generated_kernel_count == 1


@pytest.mark.parametrize(
    ("chip", "format"),
    [((9, 0), (compressed(BY_CHANNEL, None), "weight_scale", (1, -1), False)), ((10, 0), FORMATS["dynamic"])],
    ids=["weight-only", "Blackwell"],
)
def test_other_layers_are_not_given_our_kernel(checkpoint, monkeypatch, chip, format):
    from vllm.model_executor.kernels import linear as kernels

    def stock_choose(*_, **__):
        raise LookupError("asked stock")

    monkeypatch.setattr(kernels, "choose_scaled_mm_linear_kernel", stock_choose)
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(*chip))
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    with pytest.raises(LookupError, match="asked stock"):
        start(quantized(checkpoint, *format))


@pytest.mark.parametrize("disabled", ["", "fusion"])
@pytest.mark.parametrize(("cache", "allowed"), [("fp8", ROUNDING), ("auto", None)])
def test_cache_scales_apply_only_to_an_fp8_cache(checkpoint, log_lines, monkeypatch, cache, allowed, disabled):
    monkeypatch.setenv("FASTBACKEND_DISABLE", disabled)
    worker = start(checkpoint(), kv_cache_dtype=cache)
    assert "took: attention x2" in log_lines[0]
    for layer in worker.layers.values():
        layer._k_scale.fill_(0.04), layer._v_scale.fill_(0.1)
    assert_matches_transformers(worker, checkpoint.reference, allowed)
    assert {layer.kv_cache.element_size() for layer in worker.layers.values()} == {1 if cache == "fp8" else 2}
