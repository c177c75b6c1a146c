"""FP8 checkpoints and caches through the plugin, against Transformers on the weights that they stand for."""

from collections import Counter
from functools import reduce
from unittest.mock import Mock

import pytest
import torch
from fp8_formats import BY_CHANNEL, FORMATS, ROUNDING, SIZES, compressed, quantize_checkpoint
from safetensors.torch import load_file, save_file
from test_vllm_compile import assert_only_the_first_piece_computes, inductor_cache, start_compiled  # noqa: F401
from vllm import _custom_ops
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.online import fp8 as online
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_engine import Worker, assert_matches_transformers, engine_config, start

from fastbackend.engines import e4m3
from fastbackend.engines.report import Report
from fastbackend.engines.vllm import fusion, linear
from fastbackend.ops import reference


@pytest.fixture(autouse=True)
def stock_kernels_of_a_hopper(monkeypatch, vllm_process):
    """vLLM asks its compiled library whether to scale by token, and has it round merged weights to one scale."""

    def quantize_tensor(x, scale=None, use_per_token_if_dynamic=False):
        if scale is None and not use_per_token_if_dynamic:
            scale = x.float().abs().max().view(1) / 448
        return reference.quantize(x, scale)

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


@pytest.mark.parametrize(("name", "apart"), [("static", set()), ("fp8 blocks", set()), ("dynamic", {256, 384})])
def test_only_scales_that_depend_on_the_whole_row_need_a_launch_of_their_own(checkpoint, monkeypatch, name, apart):
    worker, quantize = start(quantized(checkpoint, *FORMATS[name])), Mock(wraps=e4m3.quantize)
    monkeypatch.setattr(e4m3, "quantize", quantize)
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)
    assert {call.args[0].shape[1] for call in quantize.call_args_list} == apart  # the inputs of O and down


def test_fused_attention_keeps_its_biases(checkpoint, log_lines):
    worker = start(quantized(checkpoint, *FORMATS["dynamic"], attention_bias=True))
    assert "RMSNorm+quantize x4" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("mistral", "static"), ("qwen3", "fp8 blocks"), ("qwen3", "static"), ("gemma3_text", "dynamic")],
)
def test_other_architectures(checkpoint, log_lines, model_type, name):
    worker = start(quantized(checkpoint, *FORMATS[name], model_type=model_type))
    assert "RMSNorm+quantize x4. Left to stock: nothing" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


@pytest.mark.parametrize(
    ("algorithm", "extent", "static"), [("FP8", (-1, -1), True), ("FP8_PER_CHANNEL_PER_TOKEN", (1, -1), False)]
)
def test_modelopt_checkpoints(checkpoint, log_lines, algorithm, extent, static):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    worker = start(quantized(checkpoint, config, "weight_scale", extent, static))
    assert "RMSNorm+quantize x4. Left to stock: nothing" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


def test_a_method_that_rotates_its_input_is_not_bypassed(checkpoint, log_lines, monkeypatch):
    hadamard = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]]).float()] * 7) / 128**0.5
    if not torch.cuda.is_available():
        monkeypatch.setattr(_custom_ops, "hadacore_transform", lambda x, **_: (x.float() @ hadamard).to(x.dtype))
    rotated = "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"
    places = [{"targets": [f"re:.*{name}$" for name in rotated], "location": "input"}]
    transform = {"config_groups": {"u": {"type": "hadamard", "head_dim": 128, "apply": places}}}
    config, *scheme = FORMATS["dynamic"]
    folder = quantized(checkpoint, config | {"transform_config": transform}, *scheme)
    for name, module in checkpoint.reference.named_modules():
        if name.endswith(rotated):
            module.weight.data = (module.weight.data.unflatten(1, (-1, 128)) @ hadamard).flatten(1)
    tensors = load_file(folder / "model.safetensors")
    names = [name for name in tensors if name.removesuffix(".weight").endswith(rotated)]
    tensors |= {name.replace("weight", "u_input.weight"): hadamard.sign() for name in names}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    worker = start(folder)
    assert "gate/up+SiLU x2 (CompressedTensorsLinearTransformMethod does more than multiply)" in log_lines[0]
    assert "FP8 linear x8" in log_lines[0] and "RMSNorm+quantize" not in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


def test_a_norm_whose_output_is_scaled_does_not_quantize(checkpoint, log_lines):
    adaptive = dict(model_type="mistral", ada_rms_norm_t_cond=True, ada_rms_norm_t_cond_dim=32)
    start(quantized(checkpoint, *FORMATS["dynamic"], **adaptive), load_format="dummy")
    assert "gate/up+SiLU x2, RMSNorm+quantize x2" in log_lines[0]


@pytest.mark.parametrize("method", ["fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"])
def test_weights_quantized_while_loading(checkpoint, log_lines, method):
    folder = checkpoint(**SIZES)
    # Weights of the size that `quantize_checkpoint` gives, which e4m3 holds exactly at any scale that is a power of
    # two. Each row of each block has the largest value, so that all methods choose that scale.
    for name, weight in checkpoint.reference.named_parameters():
        if name.endswith("_proj.weight"):
            values = (weight.data * 1024).clamp(-448, 448).to(torch.float8_e4m3fn).float()
            values[:, ::128] = 448 * values[:, ::128].sign()
            weight.data = values / 2048
    checkpoint.reference.save_pretrained(folder)
    with torch.compiler.set_stance("force_eager"):  # vLLM would spend half a minute compiling its rounding.
        worker = start(folder, quantization=method)
    assert "FP8 linear x8" in log_lines[0] and "RMSNorm+quantize x4. Left to stock: nothing" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)


def test_a_drafter_is_judged_by_its_own_quantization(checkpoint):
    """The target's method has no FP8 layers, and none that we take."""
    drafter = engine_config(quantized(checkpoint, *FORMATS["dynamic"]))
    target = engine_config(checkpoint("mistral"))
    target.model_config.quantization = "awq"
    worker = Worker(target)
    worker.vllm_config = drafter
    with linear.building(target, linear.objection(target)):
        Worker.load_model(worker)
    report = Report()
    fusion.take(list(worker.model.modules()), target, fusion.objection(target), report)
    assert "gate/up+SiLU x2, RMSNorm+quantize x2" in str(report)  # Attention was not offered.


def test_without_fusion(checkpoint, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_matches_transformers(start(quantized(checkpoint, *FORMATS["dynamic"])), checkpoint.reference, ROUNDING)


@pytest.mark.parametrize(("model_type", "name"), [("qwen3", "fp8 blocks"), ("llama", "static")])
def test_inductor_adds_nothing_to_a_layer(checkpoint, model_type, name):
    worker = start_compiled(quantized(checkpoint, *FORMATS[name], model_type=model_type))
    assert_matches_transformers(worker, checkpoint.reference, ROUNDING)
    assert_only_the_first_piece_computes()


def test_after_a_stock_norm_the_compiler_is_given_vllms_own_quantizer(checkpoint, monkeypatch):
    """Its passes fuse that one with the norm and the all-reduce. Ours is left for O and down."""
    monkeypatch.setattr(fusion._Vllm, "norms_objection", lambda self: "as under tensor parallelism")
    worker = start_compiled(quantized(checkpoint, *FORMATS["dynamic"]))
    worker.profile()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_matches_transformers(worker, checkpoint.reference, ROUNDING)
    counts = Counter(event.name for event in profile.events())
    assert counts["fastbackend::scaled_gemm"] == 2 * counts["fastbackend::quantize"] > 0


@pytest.mark.parametrize(
    ("chip", "format", "options"),
    [
        ((9, 0), (compressed(BY_CHANNEL, None), "weight_scale", (1, -1), False), {}),
        ((10, 0), FORMATS["dynamic"], {}),
        ((9, 0), FORMATS["dynamic"], dict(linear_backend="cutlass")),
    ],
    ids=["weight-only", "Blackwell", "--linear-backend"],
)
def test_other_layers_are_not_given_our_kernel(checkpoint, monkeypatch, chip, format, options):
    from vllm.model_executor.kernels import linear as kernels

    def stock_choose(*_, **__):
        raise LookupError("asked stock")

    monkeypatch.setattr(kernels, "choose_scaled_mm_linear_kernel", stock_choose)
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(*chip))
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    with pytest.raises(LookupError, match="asked stock"):
        start(quantized(checkpoint, *format), **options)


def test_a_named_linear_backend_is_obeyed(checkpoint, log_lines):
    start(checkpoint(), linear_backend="cutlass")
    assert "Left to stock: linear x8, LM head x1 (--linear-backend cutlass was asked for)" in log_lines[0]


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
