"""What lets vLLM build one rank's model in a lone process, with no weights, and where there is no GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import PassConfig, VllmConfig
from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_pp_group,
    get_tp_group,
    init_distributed_environment,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from fastbackend.engines.hooks import replaced
from fastbackend.ops.chips import HOPPER


def pretend_first_rank(config: VllmConfig, store: str) -> None:
    """Building a model reads the sizes of its groups, and sends nothing."""
    parallel = config.parallel_config
    with replaced(parallel, "data_parallel_size", 1), replaced(parallel, "nnodes", 1):
        init_distributed_environment(1, 0, store, 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
    for group, size in (
        (get_tp_group(), parallel.tensor_parallel_size),
        (get_pp_group(), parallel.pipeline_parallel_size),
    ):
        group.world_size, group.ranks = size, list(range(size))


def add_lora(model: nn.Module, config: VllmConfig, device: torch.device) -> nn.Module:
    """Wrap the layers as vLLM does. Its wrapper of experts needs their kernel, which only loading weights makes."""
    from vllm.lora import model_manager
    from vllm.lora.layers import BaseLayerWithLoRA
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    stock = model_manager.from_layer

    def from_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(layer, "routed_experts"):
            return stock(layer, *args, **kwargs)
        wrapper = BaseLayerWithLoRA()
        wrapper.base_layer = layer
        return wrapper

    with replaced(model_manager, "from_layer", from_layer):
        return LoRAModelRunnerMixin().load_lora_model(model, config, device)


def pretend_hopper() -> None:
    current_platform.device_type = "cpu"
    current_platform.get_device_capability = lambda device_id=0: DeviceCapability(*HOPPER)
    current_platform.opaque_attention_op = lambda: True
    current_platform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()
    current_platform.get_punica_wrapper = lambda: "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
    _pretend_default_passes()
    _pretend_cutlass()
    _pretend_experts_kernel()


@contextmanager
def marlin_anywhere() -> Iterator[None]:
    """vLLM builds a 4-bit layer only if it has a kernel of its own for it. On a Hopper, Marlin takes nearly all."""
    from vllm.model_executor.kernels import linear as kernels

    marlins = {
        "_POSSIBLE_KERNELS": kernels.MarlinLinearKernel,
        "_POSSIBLE_MXFP4_KERNELS": kernels.MarlinMxFp4LinearKernel,
        "_POSSIBLE_NVFP4_KERNELS": kernels.MarlinNvFp4LinearKernel,
    }
    with ExitStack() as stack:
        for table, marlin in marlins.items():
            stack.enter_context(replaced(kernels, table, {current_platform._enum: [marlin]}))
            for question in {"is_supported", "can_implement"} & vars(marlin).keys():
                stack.enter_context(replaced(marlin, question, staticmethod(lambda *_: (True, None))))
        yield


def _pretend_default_passes() -> None:
    """Where vLLM fuses its all-reduce with the norm, the plugin leaves that norm alone."""

    def on_hopper(default: Callable[[VllmConfig], bool], config: VllmConfig) -> bool:
        with (
            replaced(current_platform, "is_cuda", lambda: True),
            replaced(current_platform, "is_device_capability", lambda wanted: wanted in (90, HOPPER)),
        ):
            return default(config)

    PassConfig.flashinfer_max_size = lambda *_: None  # Its table is in a module that needs vLLM's kernels.
    for level in OPTIMIZATION_LEVEL_TO_CONFIG.values():
        passes = level["compilation_config"]["pass_config"]
        if callable(passes["fuse_allreduce_rms"]):
            passes["fuse_allreduce_rms"] = partial(on_hopper, passes["fuse_allreduce_rms"])


def _pretend_cutlass() -> None:
    """It decides whether FP8 inputs are scaled by token. Some modules ask as they are imported."""
    from vllm.model_executor.layers.quantization.utils import w8a8_utils

    stock = w8a8_utils.cutlass_fp8_supported
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("cutlass_fp8_supported") is stock:
            vars(module)["cutlass_fp8_supported"] = lambda: True


def _pretend_experts_kernel() -> None:
    """vLLM has none for this platform. Experts are only counted, so their format does not matter."""
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    unquantized.select_unquantized_moe_backend = lambda *_, **__: (UnquantizedMoeBackend.TRITON, TritonExperts)
    RoutedExperts._get_quant_method = lambda layer, *_: unquantized.UnquantizedFusedMoEMethod(layer.moe_config)
