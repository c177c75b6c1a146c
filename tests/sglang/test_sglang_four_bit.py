"""4-bit checkpoints in a real `Engine`, against Transformers on the weights that they stand for."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from four_bit_formats import MODELOPT_W4A4, MXFP4, NVFP4, awq, gptq, quantize_checkpoint, w4a16
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang_engine import NO_GRAPHS, assert_matches_transformers, running, start_up_line, texts

from fastbackend.engines.sglang import four_bit

SIZES = dict(hidden_size=256, intermediate_size=256, head_dim=64)
ALL_TAKEN = (
    "fastbackend took: attention x2, {} linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. "
    "Left to stock: nothing."
)
WRAPPED = dict(enable_lora=True, lora_backend="torch_native", max_lora_rank=8, lora_target_modules=["o_proj"])
# Later releases have weight-only FP4 from compressed-tensors, and refuse GPTQ with zero points.
LATER = find_spec("sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a16_nvfp4")
CASES = {
    "AWQ on two ranks": (awq(64), NO_GRAPHS | dict(tp_size=2)),
    "GPTQ with LoRA": (gptq(128), NO_GRAPHS | WRAPPED),
    "W4A16 in graphs": (w4a16(32, symmetric=False), {}),
    "ModelOpt NVFP4": (MODELOPT_W4A4, NO_GRAPHS),
} | (
    {"MXFP4": (MXFP4, NO_GRAPHS), "NVFP4": (NVFP4, NO_GRAPHS)}
    if LATER
    else {f"GPTQ v{version} with zero points": (gptq(64, False, version), NO_GRAPHS) for version in (1, 2)}
)


@pytest.mark.parametrize("name", CASES)
def test_checkpoint_matches_transformers(checkpoint, cpu_environment, name):
    format, options = CASES[name]
    folder, reference = checkpoint(**SIZES)
    quantize_checkpoint(folder, reference, format)
    with running(folder, cpu_environment, **options) as engine:
        assert start_up_line(engine) == ALL_TAKEN.format("FP4" if "FP4" in name else "INT4")
        assert_matches_transformers(engine.call("score", texts(70, 7, seed=0), [4, 6], True), reference)
        assert engine.call("describe")["launches"]["packed_gemm"]
        assert "FASTBACKEND_DISABLE=linear" in engine.call("saving_error", str(folder / "state"))


@pytest.fixture
def build(monkeypatch):
    """Builds one compressed-tensors layer as a model's constructor would."""
    monkeypatch.setattr(four_bit, "resolved", lambda arguments: arguments)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))

    def build(format, chip=(9, 0), **settings):
        settings = SimpleNamespace(**dict(load_format="auto", fp4_gemm_runner_backend="auto") | settings)
        config = CompressedTensorsConfig.from_config(format.config)
        with four_bit.claiming(SimpleNamespace(server_args=settings, is_draft_worker=False), chip, None):
            return ReplicatedLinear(128, 128, False, params_dtype=torch.float16, quant_config=config, prefix="o_proj")

    return build


@pytest.mark.parametrize(
    ("format", "options", "reason"),
    [
        (w4a16(64, bits=8), {}, "the weights have 8 bits"),
        (w4a16(64), dict(chip=(10, 0)), "the 4-bit kernels need compute capability 9.0"),
        (w4a16(64), dict(load_format="sharded_state"), "may hold weights in stock's layout"),
        (w4a16(64), dict(fp4_gemm_runner_backend="marlin"), "--fp4-gemm-backend marlin was asked for"),
    ],
)
def test_other_layers_keep_their_method(build, format, options, reason):
    layer = build(format, **options)
    assert reason in layer.four_bit.objection and not isinstance(layer.quant_method, four_bit.FourBitLinearMethod)


def test_an_update_is_refused(build):
    layer = build(w4a16(64))
    layer.quant_method.process_weights_after_loading(layer)
    with pytest.raises(ValueError, match="cannot be updated: restart, or set FASTBACKEND_DISABLE=linear"):
        layer.weight_packed.weight_loader(layer.weight_packed, torch.zeros(128, 16, dtype=torch.int32))
    if LATER:  # It asks before it loads anything.
        assert "cannot be updated" in weight_updater._unsupported_derived_weight_cache_error(layer)
