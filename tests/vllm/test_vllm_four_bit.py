"""4-bit checkpoints through the plugin, against Transformers on the weights that they stand for."""

import shutil
from collections import Counter
from contextlib import nullcontext
from functools import reduce

import pytest
import torch
from four_bit_formats import (
    AWQ_ORDER,
    MODELOPT_W4A4,
    MODELOPT_W4A16,
    MXFP4,
    NVFP4,
    awq,
    gptq,
    quantize_checkpoint,
    w4a16,
    words,
)
from safetensors.torch import load_file, save_file
from test_vllm_compile import assert_only_the_first_piece_computes, inductor_cache, start_compiled  # noqa: F401
from test_vllm_fusion import lora
from vllm import _custom_ops
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack
from vllm.model_executor.model_loader import get_model_loader, reload
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_engine import Worker, assert_matches_transformers, engine_config, logits_of, start

from fastbackend.doctor.vllm_stand_ins import marlin_anywhere
from fastbackend.engines.vllm import four_bit

SIZES = dict(intermediate_size=256)
FORMATS = {
    "AWQ": awq(64),
    "GPTQ": gptq(32),
    "GPTQ v2, by row": gptq(-1, version=2),
    "W4A16": w4a16(128),
    "W4A16 with zero points": w4a16(64, symmetric=False),
    "MXFP4": MXFP4,
    "NVFP4": NVFP4,
    "ModelOpt NVFP4": MODELOPT_W4A16,
    "ModelOpt NVFP4 with input scales": MODELOPT_W4A4,
}
ALL_TAKEN = (
    "fastbackend took: attention x2, {} linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. "
    "Left to stock: nothing."
)


@pytest.fixture(autouse=True)
def stock_kernels_of_a_hopper(vllm_process):
    with nullcontext() if current_platform.is_cuda() else marlin_anywhere():
        yield


@pytest.fixture
def stock_loads(monkeypatch):
    """The layers that stock code would have repacked, which needs a GPU."""
    layers = []
    for kernel in kernels.MarlinLinearKernel, kernels.MacheteLinearKernel, kernels.HummingLinearKernel:
        monkeypatch.setattr(kernel, "process_weights_after_loading", lambda _, layer: layers.append(layer))
    return layers


def quantized(checkpoint, format, dtype=torch.float16, **changes):
    folder = checkpoint(**SIZES | changes)
    quantize_checkpoint(folder, checkpoint.reference, format, dtype)
    return folder


def with_settings(format, **settings):
    return format._replace(config=format.config | settings)


def test_the_tests_write_awq_and_gptq_as_vllm_does():
    codes = torch.randint(16, (32, 64), dtype=torch.int32)
    assert torch.equal(words(codes, AWQ_ORDER), awq_pack(codes, 4, 32, 64))
    assert torch.equal(words(codes.T).T, gptq_pack(codes, 4, 32, 64))


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoint_matches_transformers(checkpoint, log_lines, name):
    """In NVFP4, the projections that a layer merges have different global scales."""
    worker = start(quantized(checkpoint, FORMATS[name], attention_bias=True))
    assert log_lines == [ALL_TAKEN.format("FP4" if "FP4" in name else "INT4")]
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.parametrize(("model_type", "name"), [("qwen3", "W4A16"), ("phi3", "NVFP4")])
def test_other_architectures_in_bf16(checkpoint, log_lines, model_type, name):
    """Phi-3's projections are merged in the checkpoint already."""
    worker = start(quantized(checkpoint, FORMATS[name], torch.bfloat16, model_type=model_type), dtype="bfloat16")
    assert log_lines[0].endswith("gate/up+SiLU x2. Left to stock: nothing.")
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.parametrize("method", ["save_sharded_state", "save_tensorized_model"])
def test_saving_the_engines_state_is_refused(checkpoint, tmp_path, method):
    from vllm.v1.worker.gpu_worker import Worker as GpuWorker

    worker = start(quantized(checkpoint, awq(128)))
    assert hasattr(GpuWorker, method)
    with pytest.raises(ValueError, match=r"could not be loaded: to save one, start with FASTBACKEND_DISABLE=linear$"):
        getattr(worker, method)(str(tmp_path))


def test_awq_that_marlin_could_run(checkpoint, log_lines, monkeypatch):
    """On a GPU, vLLM gives such a layer another method."""
    monkeypatch.setattr(auto_awq, "AutoAWQLinearMethod", auto_awq.AutoAWQMarlinLinearMethod)
    assert_matches_transformers(start(quantized(checkpoint, awq(128))), checkpoint.reference)
    assert log_lines == [ALL_TAKEN.format("INT4")]


def test_inductor_adds_nothing_to_a_layer(checkpoint):
    worker = start_compiled(quantized(checkpoint, FORMATS["W4A16"]))
    assert_matches_transformers(worker, checkpoint.reference)
    assert_only_the_first_piece_computes()


def test_without_fusion_each_layer_is_one_op(checkpoint, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    worker = start(quantized(checkpoint, FORMATS["AWQ"]))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        worker.profile()
    assert Counter(event.name for event in profile.events())["fastbackend::packed_gemm"] == 8
    assert_matches_transformers(worker, checkpoint.reference)


def test_lora(checkpoint, log_lines):
    folder = quantized(checkpoint, FORMATS["GPTQ"], model_type="qwen3")
    checkpoint.reference.model.layers[0].mlp.gate_proj.weight.data[:128] += torch.eye(128)  # what `lora` adds
    worker = start(folder, lambda model: lora(*model.model.layers))
    assert "INT4 linear x8" in log_lines[0] and log_lines[0].endswith("Left to stock: gate/up+SiLU x1 (LoRA).")
    assert_matches_transformers(worker, checkpoint.reference)


def test_a_method_that_rotates_its_input_is_not_bypassed(checkpoint, log_lines, monkeypatch):
    hadamard = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]]).float()] * 7) / 128**0.5
    if not torch.cuda.is_available():
        monkeypatch.setattr(_custom_ops, "hadacore_transform", lambda x, **_: (x.float() @ hadamard).to(x.dtype))
    rotated = "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"
    places = [{"targets": [f"re:.*{name}$" for name in rotated], "location": "input"}]
    transform = {"config_groups": {"u": {"type": "hadamard", "head_dim": 128, "apply": places}}}
    folder = quantized(checkpoint, with_settings(FORMATS["W4A16"], transform_config=transform))
    tensors = load_file(folder / "model.safetensors")
    for name, module in checkpoint.reference.named_modules():
        if name.endswith(rotated):
            module.weight.data = module.weight.data @ hadamard
            tensors[f"{name}.u_input.weight"] = hadamard.sign()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    worker = start(folder)
    assert "INT4 linear x8" in log_lines[0]
    assert "gate/up+SiLU x2 (CompressedTensorsLinearTransformMethod does more than multiply)" in log_lines[0]
    assert_matches_transformers(worker, checkpoint.reference)


@pytest.mark.parametrize("name", ["W4A16", "MXFP4", "NVFP4"])
def test_dummy_weights_start(checkpoint, log_lines, name):
    folder = quantized(checkpoint, FORMATS[name])
    (folder / "model.safetensors").unlink()
    logits_of(start(folder, load_format="dummy", dtype="bfloat16"))
    assert log_lines[0].endswith("gate/up+SiLU x2. Left to stock: nothing.")


def reload_weights(worker, folder):
    config, model = worker.vllm_config, worker.model
    config.model_config.model = str(folder)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config):
        if hasattr(loader, "reload_model"):
            return loader.reload_model(config, config.model_config, model)
        reload.initialize_layerwise_reload(model)
        model.load_weights(loader.get_all_weights(config.model_config, model))
        reload.finalize_layerwise_reload(model, config.model_config)


@pytest.mark.parametrize(("name", "mode"), [("AWQ", "direct"), ("NVFP4", "direct"), ("GPTQ", "layerwise")])
def test_a_reload_keeps_the_addresses(checkpoint, monkeypatch, tmp_path, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)  # Earlier releases always go layer by layer.
    # vLLM 0.26 counts GPTQ's `g_idx` thrice, and would take a layer for complete without the scales of a narrower v.
    sizes = SIZES | dict(num_key_value_heads=4)
    first = shutil.move(quantized(checkpoint, FORMATS[name], **sizes), tmp_path / "first")
    second = checkpoint(**sizes)
    for weight in checkpoint.reference.parameters():
        weight.data = weight.data.flip(0)
    checkpoint.reference.save_pretrained(second)
    quantize_checkpoint(second, checkpoint.reference, FORMATS[name])

    worker = start(first)
    addresses = {name: weight.data_ptr() for name, weight in worker.model.named_parameters()}
    reload_weights(worker, second)
    assert {name: weight.data_ptr() for name, weight in worker.model.named_parameters()} == addresses
    assert_matches_transformers(worker, checkpoint.reference)


def test_the_checkpoints_codes_take_no_memory(checkpoint):
    layer = start(quantized(checkpoint, FORMATS["W4A16"])).model.model.layers[0].mlp.down_proj
    storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage().nbytes() for weight in layer.parameters()}
    assert sum(storages.values()) < 1.25 * layer.weight_packed.nbytes


@pytest.mark.parametrize(
    ("format", "options", "reason"),
    [
        (w4a16(128, bits=8), {}, "the weights have 8 bits"),
        (w4a16(16), {}, "the group size is not 32, 64, a multiple of 128 or a whole row"),
        (w4a16(128), dict(linear_backend="marlin"), "--linear-backend marlin was asked for"),
        (w4a16(128), dict(disable="linear"), "FASTBACKEND_DISABLE"),
        (w4a16(128), dict(chip=(10, 0)), "the 4-bit kernels need compute capability 9.0"),
    ],
    ids=["8 bits", "groups of 16", "--linear-backend", "disabled", "Blackwell"],
)
def test_other_layers_are_left_to_stock(checkpoint, log_lines, monkeypatch, stock_loads, format, options, reason):
    chip = DeviceCapability(*options.pop("chip", (9, 0)))
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: chip)
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    monkeypatch.setenv("FASTBACKEND_DISABLE", options.pop("disable", ""))
    start(quantized(checkpoint, format), **options)
    left = log_lines[0].partition("Left to stock: ")[2].split("; ")
    assert left[0].startswith("linear x8") and left[0].endswith(f"({reason})") and len(stock_loads) == 8
    assert left[1].startswith("gate/up+SiLU x2 (the linear layer is stock)")


def test_reordered_channels_are_left_to_stock(checkpoint, log_lines, stock_loads):
    folder = quantized(checkpoint, with_settings(gptq(64), desc_act=True))
    if not hasattr(auto_awq, "is_weights_pre_processed"):
        start(folder)
        assert "linear x8 (act-order has reordered the input channels)" in log_lines[0]
        assert len(stock_loads) == 8
    else:  # vLLM refuses them itself.
        with pytest.raises(ValueError, match="desc_act"):
            start(folder)


def test_a_loader_of_repacked_weights_gets_stock_code_and_another_cache_key(checkpoint, monkeypatch):
    folder = quantized(checkpoint, FORMATS["W4A16"])
    ours, stock = (Worker(engine_config(folder, load_format=name)).vllm_config for name in ("auto", "sharded_state"))
    assert four_bit.engine_objection(stock) == "the load format sharded_state may hold weights in stock's layout"
    assert aot_compile_hash_factors(ours) != aot_compile_hash_factors(stock)
