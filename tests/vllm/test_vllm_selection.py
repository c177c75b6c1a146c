"""When the plugin acts, and what it leaves to stock code."""

import importlib
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.worker.worker_base import WorkerBase
from vllm_engine import Worker, engine_config, start

from fastbackend.engines.report import Report
from fastbackend.engines.vllm import register, selection
from fastbackend.engines.vllm.backend import Backend, Impl
from fastbackend.engines.vllm.selection import selecting_attention
from fastbackend.engines.vllm.versions import maps_weights
from fastbackend.ops import invariance

EVERYTHING = (
    "fastbackend took: attention x2, linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. "
    "Left to stock: nothing."
)


def parts_in_use(worker):
    """Found by looking at the model, not at the log."""
    modules = list(worker.model.modules())
    found = {
        "attention": [getattr(module, "impl", None) for module in modules],
        "linear": [getattr(module, "quant_method", None) for module in modules],
        "fusion": [module.forward for module in modules],
    }
    return {
        part
        for part, things in found.items()
        if any(getattr(thing, "__module__", "").startswith("fastbackend") for thing in things)
    }


def test_variable_turns_on_everything(checkpoint, log_lines):
    assert parts_in_use(start(checkpoint())) == {"attention", "linear", "fusion"}
    assert log_lines == [EVERYTHING]


def test_custom_turns_on_everything(checkpoint, log_lines, monkeypatch):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == {"attention", "linear", "fusion"}
    assert log_lines == [EVERYTHING]


def test_stock_engine_after_ours_is_untouched(checkpoint, log_lines, monkeypatch):
    model = checkpoint()
    start(model)
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASH_ATTN")
    assert parts_in_use(start(model)) == set()
    assert len(log_lines) == 1


def test_custom_may_belong_to_another_plugin(checkpoint, monkeypatch):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    model = checkpoint()
    load_general_plugins()
    names = registry.AttentionBackendEnum
    monkeypatch.setitem(registry._ATTN_OVERRIDES, names.CUSTOM, names.TRITON_ATTN.get_path())
    assert parts_in_use(start(model, attention_backend="CUSTOM")) == set()


@pytest.mark.parametrize("part", ["attention", "linear", "fusion"])
def test_disable_turns_off_one_part(checkpoint, log_lines, monkeypatch, part):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    monkeypatch.setenv("FASTBACKEND_DISABLE", f" {part.upper()},")
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == {"attention", "linear", "fusion"} - {part}
    assert "(FASTBACKEND_DISABLE)" in log_lines[0]


def test_unknown_part_is_refused(checkpoint, monkeypatch):
    model = checkpoint()
    monkeypatch.setenv("FASTBACKEND_DISABLE", "linear,gemm")
    with pytest.raises(ValueError, match="no part gemm: list any of attention, linear, fusion"):
        start(model)


def test_other_gpu_runs_stock_code(checkpoint, log_lines, monkeypatch):
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(8, 0))
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == set()
    assert "took: nothing" in log_lines[0]
    assert "compute capability 8.0" in log_lines[0]


def test_blackwell_runs_stock_code_until_opted_in(checkpoint, log_lines, monkeypatch):
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(10, 0))
    assert parts_in_use(start(checkpoint())) == set()
    assert "FASTBACKEND_EXPERIMENTAL_SM100=1" in log_lines[0]
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    assert parts_in_use(start(checkpoint())) == {"attention", "linear", "fusion"}
    assert parts_in_use(start(checkpoint(head_dim=256))) == {"linear", "fusion"}
    assert parts_in_use(start(checkpoint(), kv_cache_dtype="fp8")) == {"linear", "fusion"}
    assert "the FP8 kernels need compute capability 9.0" in log_lines[-1]


@pytest.mark.parametrize(("chip", "parts"), [((9, 0), {"attention", "linear", "fusion"}), ((10, 0), set())])
def test_batch_invariance_reaches_the_ops_on_hopper(checkpoint, monkeypatch, chip, parts):
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(*chip))
    monkeypatch.setattr(invariance, "_on", False)
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert parts_in_use(start(checkpoint())) == parts
    assert invariance.is_batch_invariant()


def test_old_driver_runs_stock_code(checkpoint, log_lines, monkeypatch):
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, 12080))
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == set()
    assert "(the driver runs CUDA up to 12.8, and the kernels need 13.0: install driver 580" in log_lines[0]


def test_custom_for_one_kind_of_layer_sets_everything_up(checkpoint, log_lines, monkeypatch):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    monkeypatch.setattr(invariance, "_on", False)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = checkpoint("gemma2", sliding_window=32, layer_types=["sliding_attention", "full_attention"])
    worker = start(model, attention_config={"backend_per_kind": {"full_attention": "CUSTOM"}})
    assert [layer.attn_backend is Backend for layer in worker.layers.values()] == [False, True]
    assert invariance.is_batch_invariant()
    assert "attention x1 (CUSTOM was asked for in other layers)" in log_lines[0]


def test_custom_for_the_drafter_alone_sets_everything_up(checkpoint, monkeypatch):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    model = checkpoint()
    drafter = dict(method="draft_model", model=str(model), num_speculative_tokens=2, attention_backend="CUSTOM")
    assert parts_in_use(start(model, speculative_config=drafter)) == {"linear", "fusion"}


def test_adaptive_verification_gets_stock_attention(checkpoint, log_lines):
    config = engine_config(checkpoint())
    config.speculative_config = SimpleNamespace(enable_adaptive_verification=True)
    report = Report()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.float16),
        selecting_attention(config, None, report),
    ):
        assert Attention(4, 64, 1.0, cache_config=config.cache_config).attn_backend is not Backend
    assert "attention x1 (adaptive verification)" in str(report)


@pytest.mark.parametrize("load_format", ["auto", "ipc_cache", "model_share"])
def test_weights_of_another_process_keep_stock_names_and_layouts(checkpoint, monkeypatch, load_format):
    """As those loaders do, this builds the model and never lets a kernel process its weights."""

    def build(vllm_config):
        with set_default_torch_dtype(torch.float16), torch.device("meta"):
            return initialize_model(vllm_config)

    def layout():
        config = engine_config(model)
        config.load_config.load_format = load_format
        worker = Worker(config)
        worker.load_model()
        return type(worker.model), list(worker.model.state_dict()), parts_in_use(worker)

    model = checkpoint()
    monkeypatch.setattr("vllm_engine.get_model", build)
    *ours, parts = layout()
    assert {"attention", "linear"} <= parts
    if load_format != "auto":
        monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
        assert ours == list(layout()[:2])


def test_version_number_decides_nothing(checkpoint, log_lines, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert parts_in_use(start(checkpoint())) == {"attention", "linear", "fusion"}
    assert len(log_lines) == 1


@pytest.mark.parametrize(
    ("module", "parts"),
    [
        ("selection", {"linear", "fusion"}),
        ("linear", {"attention", "fusion"}),
        ("fusion", {"attention", "linear"}),
        ("loading", set()),
    ],
)
def test_part_that_cannot_be_imported_alone_goes_to_stock_code(checkpoint, log_lines, monkeypatch, module, parts):
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    importlib.import_module("fastbackend.engines.vllm.fusion")
    monkeypatch.setitem(sys.modules, f"fastbackend.engines.vllm.{module}", None)
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == parts
    [line] = log_lines
    assert line.count("fastbackend cannot attach to this release") == 1


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (Impl, "__abstractmethods__", frozenset({"prepare"}), "AttentionImpl needs prepare"),
        (AttentionImpl, "forward", lambda self, layer, mask: None, "AttentionImpl.forward takes mask"),
        (selection, "BATCH_FIELDS", {"lengths"}, "CommonAttentionMetadata has no lengths"),
    ],
    ids=["abstract method", "argument", "field"],
)
def test_changed_attention_contract_goes_to_stock_code(checkpoint, log_lines, monkeypatch, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    assert parts_in_use(start(checkpoint(), attention_backend="CUSTOM")) == {"linear", "fusion"}
    assert f"attention x2 (fastbackend cannot attach to this release: {reason})" in log_lines[0]


def test_changed_fp8_contract_costs_only_the_fp8_layers(checkpoint, log_lines, monkeypatch):
    monkeypatch.setattr("fastbackend.engines.vllm.fp8.Kernel.__abstractmethods__", frozenset({"prepare"}))
    assert parts_in_use(start(checkpoint())) == {"attention", "linear", "fusion"}
    assert "LinearKernel needs prepare)" in log_lines[0]


def test_missing_registry_leaves_vllm_alone(log_lines, monkeypatch):
    monkeypatch.delattr(registry, "register_backend")
    stock_init = WorkerBase.__init__
    register()
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    register()
    assert WorkerBase.__init__ is stock_init
    [line] = log_lines
    assert "took: nothing" in line and "register_backend" in line


@pytest.mark.parametrize(
    ("options", "parts", "reason"),
    [
        (dict(dtype="float32"), set(), "(the model is torch.float32)"),
        (dict(kv_cache_dtype="fp8_e5m2"), {"linear", "fusion"}, "attention x2 (the KV cache is fp8_e5m2)"),
        (dict(attention_backend="TRITON_ATTN"), {"linear", "fusion"}, "attention x2 (TRITON_ATTN was asked for)"),
        (dict(cpu_offload_gb=1), {"attention"}, "(weights are offloaded)"),
    ],
    ids=["fp32", "e5m2 cache", "named backend", "offloading"],
)
def test_unsupported_option_goes_to_stock_code(checkpoint, log_lines, options, parts, reason):
    assert parts_in_use(start(checkpoint(), **options)) == parts
    assert reason in log_lines[0]


def test_quantized_model_keeps_its_own_linear_layers(checkpoint, log_lines):
    class Method(UnquantizedLinearMethod):
        pass

    @register_quantization_config("test_scheme")
    class Scheme(QuantizationConfig):
        get_name = classmethod(lambda cls: "test_scheme")
        get_supported_act_dtypes = classmethod(lambda cls: [torch.float16])
        get_min_capability = classmethod(lambda cls: 0)
        get_config_filenames = classmethod(lambda cls: [])
        from_config = classmethod(lambda cls, config: cls())

        def get_quant_method(self, layer, prefix):
            return Method() if prefix.endswith("_proj") else None

    start(checkpoint(), quantization="test_scheme")
    assert log_lines == [
        "fastbackend took: attention x2, LM head x1, add+RMSNorm x5, RoPE+KV write x2. "
        "Left to stock: linear x8 (run by Method); gate/up+SiLU x2 (the linear layer is stock)."
    ]


def test_unaligned_linear_layer_alone_goes_to_stock_code(checkpoint, log_lines):
    start(checkpoint(intermediate_size=100))
    assert "linear x6" in log_lines[0]
    assert "linear x2 (the input size is not a multiple of 8)" in log_lines[0]


@pytest.mark.parametrize(
    ("layer", "arguments", "reason"),
    [
        (Attention, dict(alibi_slopes=[0.5] * 4), "ALiBi"),
        (Attention, dict(head_size=512), "head_size not supported"),
        (Attention, dict(head_size_v=32), "keys and values differ in size"),
        (Attention, dict(attn_backend=TritonAttentionBackend), "the model names its own backend"),
        pytest.param(
            *(Attention, dict(query_pre_quantized=True), "the layer needs query_pre_quantized"),
            marks=pytest.mark.skipif(
                "query_pre_quantized" not in inspect.signature(Attention).parameters,
                reason="this vLLM has no such query",
            ),
        ),
        (Attention, dict(attn_type="encoder_decoder"), "attention type"),
        (type("Own", (ChunkedLocalAttention,), {}), dict(attention_chunk_size=32), "not a plain attention layer"),
    ],
)
def test_unsupported_attention_layer_alone_goes_to_stock_code(checkpoint, layer, arguments, reason):
    config = engine_config(checkpoint(), attention_backend="CUSTOM")
    common = dict(num_heads=4, head_size=64, scale=1.0, cache_config=config.cache_config)
    report = Report()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.float16),
        selecting_attention(config, None, report),
    ):
        assert Attention(prefix="layers.0", **common).attn_backend is Backend
        assert not issubclass(layer(prefix="layers.1", **common | arguments).attn_backend, Backend)
    assert f"attention x1 ({reason}" in str(report)


def test_layers_that_no_part_looks_at_are_counted(checkpoint, log_lines, monkeypatch):
    from transformers import SiglipVisionConfig, SiglipVisionModel
    from vllm.model_executor.layers.attention import MMEncoderAttention
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    class OwnAttention(torch.nn.Module):
        pass

    class LinearAttention(torch.nn.Module, MambaBase):
        get_state_shape = get_state_dtype = mamba_type = None

    def build(vllm_config):
        with set_default_torch_dtype(torch.float16), torch.device("meta"):
            model = initialize_model(vllm_config)
            model.vision_tower = SiglipVisionModel(SiglipVisionConfig(num_hidden_layers=3, vision_use_head=False))
            model.encoder = MMEncoderAttention(2, 64)
        model.own, model.mixer = OwnAttention(), LinearAttention()
        vllm_config.compilation_config.static_forward_context.update(own=model.own, mixer=model.mixer)
        return model

    monkeypatch.setattr("vllm_engine.get_model", build)
    start(checkpoint())
    assert "took: attention x2," in log_lines[0]
    assert "Left to stock: attention x1 (the model names its own backend)" in log_lines[0]
    assert "vision attention x1" in log_lines[0].partition("Left to stock")[0]
    assert "vision attention x3, recurrent mixer x1 (fastbackend has no kernel for them)" in log_lines[0]


def test_an_engine_that_exports_its_weights_shares_them(checkpoint):
    config = engine_config(checkpoint())
    assert not maps_weights(config)
    config.model_share_config = SimpleNamespace(export=True)
    assert maps_weights(config)


def test_variable_passes_the_check_for_unknown_variables(checkpoint, monkeypatch):
    model = checkpoint()
    monkeypatch.setattr(WorkerBase, "__init__", WorkerBase.__init__)  # `register` wraps it again.
    monkeypatch.delitem(envs.environment_variables, "VLLM_ATTENTION_BACKEND", raising=False)
    register()
    engine_config(model, fail_on_environ_validation=True)
