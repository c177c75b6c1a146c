"""vLLM's own layer of experts, on whichever kernels it picks for the format. Its log names them."""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastbackend.bench.experts_inputs import ExpertsInputs, Stack
from fastbackend.bench.measure import Contender
from fastbackend.bench.quantized import MXFP4_GROUP, Fp4
from fastbackend.ops.reference import SCALE_BLOCK


class _Built(NamedTuple):
    config: Any
    layers: list[Any]  # one for each copy of the weights


# By w13 and then by backend, since loading and repacking take longer than timing.
_built: WeakKeyDictionary[Stack, dict[str, _Built]] = WeakKeyDictionary()


def _compressed(name: str, weights: dict[str, Any], activations: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": name}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": {"all": group}, "ignore": []}


def _quantization(inputs: ExpertsInputs) -> dict[str, Any] | None:
    """As a checkpoint's config would give it."""
    weights = inputs.case.weights
    if weights == "fp8-block":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [SCALE_BLOCK] * 2}
    if weights == "fp8":
        e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
        by_token = e4m3 | {"strategy": "token", "dynamic": True}
        return _compressed("float-quantized", e4m3 | {"strategy": "channel"}, by_token)
    groups = {"num_bits": 4, "strategy": "group", "symmetric": weights != "int4-zeros"}
    if weights == "fp4":
        return _compressed("mxfp4-pack-quantized", groups | {"type": "float", "group_size": MXFP4_GROUP})
    if weights.startswith("int4"):
        return _compressed("pack-quantized", groups | {"type": "int", "group_size": inputs.case.shape.int4_group})
    return None


def _pairs(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


def _words(codes: Tensor) -> Tensor:
    return _pairs(codes).flatten().view(torch.int32).view(len(codes), -1)


def stored_tensors(stack: Stack, expert: int, weights: str) -> dict[str, Tensor]:
    """One expert's tensors, by the ends of their names in a checkpoint."""
    if stack.scale is not None:
        scale_name = "weight_scale_inv" if weights == "fp8-block" else "weight_scale"
        return {"weight": stack.copies[0][expert], scale_name: stack.scale[expert]}
    if not stack.rounded:
        return {"weight": stack.matrix(expert)}
    matrix = stack.rounded[expert]
    if isinstance(matrix, Fp4):
        return {"weight_packed": _pairs(matrix.codes), "weight_scale": matrix.scales}
    zeros = {} if matrix.zeros is None else {"weight_zero_point": _words(matrix.zeros.T).T}
    return {"weight_packed": _words(matrix.codes), "weight_scale": matrix.scales} | zeros


def _checkpoint(inputs: ExpertsInputs) -> Iterator[tuple[str, Tensor, str, int]]:
    """The parameter's name, and the tensor, shard and expert that vLLM's loader takes for it."""
    for expert in range(inputs.case.shape.experts):
        for name, both in stored_tensors(inputs.w13, expert, inputs.case.weights).items():
            for shard, tensor in zip(("w1", "w3"), both.chunk(2), strict=True):
                yield f"w13_{name}", tensor, shard, expert
        for name, tensor in stored_tensors(inputs.w2, expert, inputs.case.weights).items():
            yield f"w2_{name}", tensor, "w2", expert


def _start_rank(device: torch.device) -> None:
    """What vLLM's worker sets up before it builds a model. A lone rank sends nothing."""
    from vllm import distributed
    from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

    if not distributed.model_parallel_is_initialized():
        folder = TemporaryDirectory()
        atexit.register(folder.cleanup)
        distributed.init_distributed_environment(1, 0, f"file://{folder.name}/store", 0, backend="gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    if not is_workspace_manager_initialized():
        init_workspace_manager(device)


def loaded_layer(inputs: ExpertsInputs, number: int) -> Any:
    """With the weights still as a checkpoint has them. It needs a current config."""
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    (hidden, inner, count, k), stored = inputs.case.shape, _quantization(inputs)
    _start_rank(inputs.x.device)
    make = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    quantization = stored and get_quantization_config(stored["quant_method"]).from_config(stored)
    with set_default_torch_dtype(inputs.x.dtype), inputs.x.device:
        layer = make(count, k, hidden, inner, quant_config=quantization, prefix=f"model.layers.{number}.mlp.experts")
    holder = layer.routed_experts
    for name, tensor, shard, expert in _checkpoint(inputs):
        holder.weight_loader(getattr(holder, name), tensor, name, shard, expert)
    return layer


def vllm_config(backend: str) -> Any:
    from vllm.config import KernelConfig, VllmConfig

    return VllmConfig(kernel_config=KernelConfig(moe_backend=backend))


def _build(inputs: ExpertsInputs, backend: str) -> _Built:
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = vllm_config(backend)
    with set_current_vllm_config(config), set_default_torch_dtype(inputs.x.dtype):
        layers = [loaded_layer(inputs, number) for number in range(len(inputs.w13.copies))]
        for layer in layers:
            layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    return _Built(config, layers)


def vllm_layer(inputs: ExpertsInputs, backend: str = "auto") -> Contender:
    """`backend` is a value of vLLM's `--moe-backend`."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.utils import flashinfer

    if backend not in (built := _built.setdefault(inputs.w13, {})):
        built[backend] = _build(inputs, backend)
    config, layers = built[backend]

    def call(index: int) -> Tensor:
        with set_forward_context(None, config):
            return inputs.checked(layers[index % len(layers)](inputs.x, inputs.logits[index]))

    # As a server's warm-up does. Some kernels are built on first use, and FlashInfer's measure their tactics.
    with ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        if backend == "auto" and flashinfer.has_flashinfer():
            stack.enter_context(flashinfer.autotune())
        for index in range(min(len(layers), inputs.count)):
            call(index)
    return Contender(call, tolerance=inputs.tolerance)
