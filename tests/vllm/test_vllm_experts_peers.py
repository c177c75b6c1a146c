"""The peers of `bench experts`, against the installed vLLM. Off a GPU, all but its kernels run."""

import inspect
import json
from types import SimpleNamespace

import pytest
import torch
from test_bench import clock, cpu_pool  # noqa: F401

from fastbackend.bench import experts_triton, experts_vllm, timing
from fastbackend.bench.experts_inputs import ExpertsCase, ExpertsInputs, Layers, LayerShape
from fastbackend.bench.measure import mismatch
from fastbackend.cli import main
from fastbackend.engines.four_bit import formats
from fastbackend.ops import reference

off_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the real kernels are tested")


@pytest.fixture
def inputs_of(monkeypatch):
    monkeypatch.setattr(timing, "run_length", lambda *sizes: 4)
    monkeypatch.setattr(timing, "L2_BYTES", 1)

    def make(weights):
        case = ExpertsCase(LayerShape(256, 128, 4, 2), 3, weights)
        return ExpertsInputs(case, *Layers().of(case, cpu_pool(0.02)))

    return make


@off_gpu
@pytest.mark.parametrize("weights", ["bf16", "fp8-block"])
def test_the_search_hands_vllm_the_fastest_config_and_leaves_none_behind(inputs_of, request, monkeypatch, weights):
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe import fused_moe as kernels
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router

    clock, inputs, seen = request.getfixturevalue("clock"), inputs_of(weights), []  # noqa: F811
    # Off a GPU, the package exports stubs.
    signatures = {f.__name__: inspect.signature(f) for f in (fused_topk_router.fused_topk, kernels.fused_experts)}

    def fused_topk(*args):
        given = signatures["fused_topk"].bind(*args).arguments
        return *reference.route(given["gating_output"], given["topk"]), None

    def fused_experts(*args, **options):
        given = signatures["fused_experts"].bind(*args, **options).arguments
        seen.append(config := fused_moe.get_config())
        if config["num_stages"] == 5:
            raise RuntimeError("out of resource: shared memory")
        clock.us += 100 - config["num_warps"] - config["BLOCK_SIZE_M"].bit_length() * 3 - config["num_stages"] * 3
        routing = given["topk_weights"], given["topk_ids"]
        return reference.experts(inputs.x.float(), inputs.w13.matrix, inputs.w2.matrix, *routing)

    monkeypatch.setattr(fused_moe, "fused_topk", fused_topk)
    monkeypatch.setattr(fused_moe, "fused_experts", fused_experts)
    monkeypatch.setattr(kernels, "get_moe_configs", lambda *_: None)  # It would ask for the GPU's name.
    experts_triton.tuned_triton(inputs).call(0)
    assert [seen[-1][name] for name in ("BLOCK_SIZE_M", "num_warps", "num_stages")] == [64, 8, 4]
    assert any(config["num_stages"] == 5 for config in seen) and fused_moe.get_config() is None


@pytest.fixture
def cuda_choices(monkeypatch):
    """vLLM picks its kernels as on a GPU. Some modules ask its compiled library as they are imported."""
    from vllm import _custom_ops, distributed
    from vllm.model_executor.layers.fused_moe.experts import marlin_moe, triton_moe  # noqa: F401
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform
    from vllm.v1.worker.workspace import reset_workspace_manager

    get_quantization_config("fp8")
    for name in (
        "cutlass_scaled_mm_supports_fp8",
        "cutlass_scaled_mm_supports_block_fp8",
        "cutlass_group_gemm_supported",
    ):
        monkeypatch.setattr(_custom_ops, name, lambda *_: True)
    for name in "supports_fp8", "has_device_capability", "is_cuda":
        monkeypatch.setattr(current_platform, name, lambda *_: True)
    monkeypatch.setattr(current_platform, "is_cuda_alike", lambda: distributed.model_parallel_is_initialized())
    yield
    reset_workspace_manager()


@off_gpu
@pytest.mark.usefixtures("cuda_choices")
@pytest.mark.parametrize("weights", ["packed", "fp8", "fp8-block", "int4", "int4-zeros", "fp4"])
def test_vllms_own_layer_loads_every_tensor(inputs_of, weights):
    from vllm.config import VllmConfig, set_current_vllm_config

    inputs = inputs_of(weights)
    with set_current_vllm_config(VllmConfig()):
        holder = experts_vllm.loaded_layer(inputs, 0).routed_experts
    for prefix, stack in ("w13", inputs.w13), ("w2", inputs.w2):
        stored = experts_vllm.stored_tensors(stack, 3, weights)
        for name, tensor in stored.items():
            held = getattr(holder, f"{prefix}_{name}")
            assert torch.equal((held[3].T if getattr(held, "is_transposed", 0) else held[3]).double(), tensor.double())
        if stack.rounded:
            read = (formats.MXFP4 if weights == "fp4" else formats.COMPRESSED_INT4).pack
            assert torch.equal(read(SimpleNamespace(**stored, params_dtype=torch.bfloat16)).unpack(), stack.matrix(3))


@off_gpu
@pytest.mark.usefixtures("cuda_choices")
def test_vllms_own_layer_runs_down_to_its_kernels(inputs_of, monkeypatch):
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router

    def fused_topk(gating_output, topk, renormalize, **options):
        return *reference.route(gating_output, topk, renormalize=renormalize), None

    def apply(kernel, hidden_states, w1, w2, topk_weights, topk_ids, **options):
        return reference.experts(hidden_states, w1.__getitem__, w2.__getitem__, topk_weights, topk_ids)

    monkeypatch.setattr(fused_topk_router, "fused_topk", fused_topk)
    monkeypatch.setattr(FusedMoEKernel, "apply", apply)
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer", lambda: False)  # It takes long to import.
    inputs = inputs_of("bf16")
    assert mismatch(experts_vllm.vllm_layer(inputs).call(inputs.count - 1), inputs.expected()) is None


@off_gpu
@pytest.mark.usefixtures("cuda_choices")
@pytest.mark.parametrize("weights", ["int4", "int4-zeros", "fp4"])
def test_vllm_takes_marlin_when_it_is_named(inputs_of, weights):
    from vllm.config import set_current_vllm_config

    with set_current_vllm_config(experts_vllm.vllm_config("marlin")):
        method = experts_vllm.loaded_layer(inputs_of(weights), 0).routed_experts.quant_method
    assert method.experts_cls.__name__ == "MarlinExperts"


def test_triton_gets_packed_weights_as_bf16(inputs_of, monkeypatch):
    inputs = inputs_of("packed")

    def layer(logits, w13, w2):
        return reference.experts(inputs.x, w13.__getitem__, w2.__getitem__, *reference.route(logits, 2))

    monkeypatch.setattr(experts_triton, "_layer", lambda _: layer)
    assert mismatch(experts_triton.triton(inputs).call(inputs.count - 1), inputs.expected()) is None


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("weights", ["bf16", "fp8-block", "int4", "fp4"])
def test_vllms_own_layer_gives_the_right_output(tmp_path, weights):
    command = f"bench experts --layers 1024/512/32/4 -m 16 --skew 1 --weights {weights} --peers vllm"
    assert main(f"{command} --json {tmp_path}/out.json".split()) == 0
    [case] = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["measurements"]["vllm"]["error"] is None
