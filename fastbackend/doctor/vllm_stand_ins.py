"""What lets vLLM build one rank's model in a lone process, with no weights, and where there is no GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from operator import attrgetter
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

# By the module that chooses for a format: its function, and a kernel that a Hopper has.
_EXPERTS_KERNELS = {
    "unquantized": ("select_unquantized_moe_backend", "UnquantizedMoeBackend.TRITON"),
    "fp8": ("select_fp8_moe_backend", "Fp8MoeBackend.TRITON"),
    "mxfp4": ("select_mxfp4_moe_backend", "Mxfp4MoeBackend.MARLIN"),
    "int_wna16": ("select_wna16_moe_backend", "WNA16MoEBackend.MARLIN"),
}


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


@contextmanager
def experts_anywhere() -> Iterator[None]:
    """Likewise for experts. The kernel only decides how they are padded, and is never made."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    stock_get = RoutedExperts._get_quant_method

    class QuantizedMoEMethod(UnquantizedFusedMoEMethod):
        """For a format that has no stand-in, and that the plugin does not take."""

    def get_quant_method(layer: Any, *args: Any) -> Any:
        try:
            return stock_get(layer, *args)
        except (NotImplementedError, ValueError):
            return QuantizedMoEMethod(layer.moe_config)

    with ExitStack() as stack:
        stack.enter_context(replaced(RoutedExperts, "_get_quant_method", get_quant_method))
        stack.enter_context(replaced(type(current_platform), "num_compute_units", staticmethod(lambda *_: 132)))
        for oracle, (chooser, kernel) in _EXPERTS_KERNELS.items():
            home = import_module(f"vllm.model_executor.layers.fused_moe.oracle.{oracle}")
            stock, choice = getattr(home, chooser), (attrgetter(kernel)(home), MarlinExperts)
            stand_in = partial(lambda choice, *_, **__: choice, choice)
            stack.enter_context(_replaced_everywhere(chooser, stock, stand_in))
        yield


@contextmanager
def _replaced_everywhere(name: str, stock: object, stand_in: object) -> Iterator[None]:
    """In each of vLLM's modules that has imported it by name, or does so inside this context."""

    def swap(old: object, new: object) -> None:
        for path, module in list(sys.modules.items()):
            if path.startswith("vllm.") and vars(module).get(name) is old:
                vars(module)[name] = new

    swap(stock, stand_in)
    try:
        yield
    finally:
        swap(stand_in, stock)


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
