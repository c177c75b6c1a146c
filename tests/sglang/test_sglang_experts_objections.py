"""Why a layer of experts, or its router, stays with SGLang, and other cases that need no engine."""

from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.topk import TopK, TopKConfig
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.server_args import ServerArgs
from torch import nn

from fastbackend.engines.experts import Experts, ExpertsVerdict, formats
from fastbackend.engines.report import Report
from fastbackend.engines.sglang import arguments, experts, experts_formats, experts_layers, experts_routing
from fastbackend.engines.sglang.versions import SETTINGS


def bare(kind, **attributes):
    """Its constructor would ask for a running engine."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def layer_with(**config):
    sizes = dict(num_local_experts=8, num_experts=8, hidden_size=64, intermediate_size_per_partition=64, top_k=2)
    return SimpleNamespace(
        **sizes,
        quant_method=bare(UnquantizedFusedMoEMethod),
        moe_runner_config=MoeRunnerConfig(**config),
        params_dtype=torch.bfloat16,
        num_fused_shared_experts=0,
        should_fuse_routed_scaling_factor_in_topk=False,
        experts_verdict=ExpertsVerdict("unused"),
    )


def settings_with(prefill="breakable", **changes):
    graphs = SimpleNamespace(prefill=SimpleNamespace(backend=prefill))
    plain = dict(enable_lora=False, lora_paths=None, load_format="auto", cuda_graph_config=graphs)
    return SimpleNamespace(**plain | changes)


def test_every_argument_that_is_read_exists_in_this_release():
    fields = {*experts._UNSERVED, *experts_routing._WATCHED, "moe_runner_backend"}
    fields -= {"attn_dp_size"} if version("sglang").startswith("0.") else set()
    assert [field for field in fields if not hasattr(ServerArgs(model_path="dummy"), field)] == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        (dict(moe_runner_backend="triton"), "--moe-runner-backend triton was asked for"),
        (dict(cpu_offload_gb=1), "weights are offloaded"),
    ],
)
def test_what_the_user_asked_for_stands(monkeypatch, changes, reason):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "attention")
    monkeypatch.setattr(arguments, "capability", lambda *_: (9, 0))
    assert arguments._objections(SimpleNamespace(**dict.fromkeys(SETTINGS, 0) | changes))["experts"] == reason


@pytest.mark.parametrize(
    ("changes", "chip", "reason"),
    [
        (dict(enable_eplb=True), (9, 0), "--enable-eplb is set"),
        (dict(moe_a2a_backend="deepep"), (9, 0), "--moe-a2a-backend is set"),
        (dict(enable_lora=True), (9, 0), "LoRA"),
        (dict(load_format="sharded_state"), (9, 0), "the load format sharded_state may hold"),
        ({}, (10, 0), "the kernels for experts need compute capability 9.0"),
    ],
)
def test_settings_that_leave_every_layer(monkeypatch, changes, chip, reason):
    monkeypatch.setattr(experts, "resolved", lambda settings: settings)
    runner, report = SimpleNamespace(server_args=settings_with(**changes), is_draft_worker=False), Report()
    experts.count([bare(experts_layers.FusedMoE)], runner, chip, None, report)
    assert f"Left to stock: experts x1 ({reason}" in str(report)


def test_a_block_that_may_read_the_weights_keeps_its_layer(monkeypatch):
    monkeypatch.setattr(experts_layers, "resolved", lambda settings: settings)
    with experts_layers.claiming(SimpleNamespace(server_args=None), None):
        block = nn.Sequential(bare(experts_layers.FusedMoE))
    assert block[0].experts_verdict.experts == "fastbackend does not know how Sequential uses them"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (dict(is_gated=False), "no gate"),
        (dict(swiglu_limit=10), "a clamp or a slope"),
        (dict(gemm1_alpha=1.702, gemm1_clamp_limit=6), "a clamp or a slope"),
        (dict(gemm1_alpha=1.702, gemm1_clamp_limit=7, gate_up_interleaved=False), "a clamp or a slope"),
        (dict(no_combine=True), "sums the experts' outputs itself"),
        (dict(routed_scaling_factor=2.5, apply_router_weight_on_input=True), "scaling factor"),
        (dict(activation="gelu"), "the activation is gelu"),
    ],
)
def test_other_arithmetic_is_refused(config, reason):
    described = experts_formats.describe(layer_with(**config))
    assert reason in (described if isinstance(described, str) else described.size_objection())


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({}, {}, None),
        (dict(custom_routing_function=max), {}, "the model has a function of its own"),
        (dict(scoring_func="sqrtsoftplus"), {}, "the scores are sqrtsoftplus"),
        (dict(apply_routed_scaling_factor_on_output=True), {}, "the router applies a scaling factor of its own"),
        ({}, dict(enable_return_routed_experts=True), "--enable-return-routed-experts is set"),
        ({}, dict(attn_dp_size=2), "--attn-dp-size is set"),
        ({}, dict(prefill="tc_piecewise"), "prefill graphs are compiled"),
    ],
)
def test_other_routers_stay(config, settings, reason):
    block = SimpleNamespace(experts=layer_with(), topk=bare(TopK, topk_config=TopKConfig(2, **config)))
    experts_routing.take_router(block, settings_with(**settings))
    assert block.experts.experts_verdict.routing_objection == reason
    assert ("forward" in vars(block.topk)) == (reason is None)


def test_scales_that_were_written_past_their_loader_take_effect():
    layer, described = nn.Module(), Experts(formats.FP8, 2, 128, 128, 1, torch.bfloat16)
    layer.w13_weight_scale = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    layer.w13_weight_scale.weight_loader = None
    experts_layers._process(described, None, None, layer)
    in_graphs = described.stacks(layer)[0].operands()[1]
    layer.w13_weight_scale.data[1] = 3
    experts_layers._process(described, None, None, layer)
    assert in_graphs.flatten().tolist() == [1, 1, 3, 3]
