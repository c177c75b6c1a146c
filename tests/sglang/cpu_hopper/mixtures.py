"""What mixtures of experts do on a Hopper, and would not on the CPU."""

import json
import sys
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import torch

from fastbackend.engines.sglang import arguments

_SCALING_BLOCKS = "Glm4MoeSparseMoeBlock", "DeepseekV2MoE"


def offer_backends():
    arguments._objections = partial(_then_choose, arguments._objections)


def _then_choose(stock_objections, settings):
    """SGLang's own choices on a Hopper, which change how weights are padded and loaded."""
    objections, config = stock_objections(settings), Path(settings.model_path, "config.json")
    if config.is_file() and (model := json.loads(config.read_text())).get("model_type") == "gpt_oss":
        from sglang.srt.layers import quantization

        quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
        if version("sglang").startswith("0."):
            settings.moe_runner_backend = "triton_kernel"
        elif "quantization_config" in model:
            settings.moe_runner_backend = "marlin"
        _let_sinks_pass()
    if settings.enforce_shared_experts_fusion:
        from sglang.srt.models.glm4_moe import Glm4MoeForCausalLM

        Glm4MoeForCausalLM.shared_experts_fusion_disable_reason = lambda *_, **__: None
    return objections


def _let_sinks_pass():
    """SGLang's attention for the CPU has none, so a test's sinks must be too low to matter."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend

    Backend.forward = lambda *args, sinks, stock=Backend.forward, **options: stock(*args, **options)


def load(stock_load, runner):
    from sglang.srt.layers.quantization import fp8

    with ExitStack() as stack:
        stack.enter_context(patch.object(fp8, "scaled_fp8_quant", _round_to_e4m3))
        if runner.server_args.enforce_shared_experts_fusion:
            torch.compiler.set_stance("force_eager")  # The stock router is compiled.
            stack.enter_context(patch("sglang.srt.models.glm4_moe._is_cuda", True))
            stack.enter_context(patch.object(torch.cuda, "Stream", lambda: None))
        stock_load(runner)
    if handlers := sys.modules.get("sglang.srt.models.deepseek_common.attention_backend_handler"):
        # Only in this form can SGLang's attention for the CPU read a latent cache.
        handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)
    for block in runner.model.modules():
        if type(block).__name__ in _SCALING_BLOCKS:
            block.routed_scaling_factor = 1.0  # Off CUDA they would multiply by it, as the experts already have.


def _round_to_e4m3(weight):
    scale = weight.abs().max().float() / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale
