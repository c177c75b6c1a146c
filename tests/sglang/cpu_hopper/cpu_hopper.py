"""An SGLang plugin for tests, found through this folder, that presents the CPU as a Hopper with CUDA graphs."""

import json
import multiprocessing
import os
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import drafters
import mixtures
import torch
from recorded_graph import RecordedGraph, record
from torch._C import DispatchKey, DispatchKeySet

from fastbackend import quantize
from fastbackend.compare.worker import Probe
from fastbackend.ops import library

_EXECUTOR = "sglang.srt.model_executor"
_ALLOCATOR = "sglang.srt.mem_cache.allocator.paged.PagedTokenToKVPoolAllocator"


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from fastbackend.engines.sglang import arguments

    arguments.capability = lambda *_: (9, 0)
    torch.get_device_module = lambda device=None: torch.cpu  # A recent torch answers cuda even without a GPU.
    # Off CUDA, SGLang imports vLLM's RoPE kernel and never calls it.
    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)
    HookRegistry.register(f"{_EXECUTOR}.model_runner.ModelRunner.init_cuda_graphs", capture_graphs, HookType.AROUND)
    if os.environ.get("CPU_HOPPER_FORK"):
        fork_children()
    HookRegistry.register(f"{_EXECUTOR}.model_runner.ModelRunner.load_model", load_as_on_hopper, HookType.AROUND)
    HookRegistry.register("fastbackend.engines.sglang.loading.take_model", take_as_on_cuda, HookType.AROUND)
    HookRegistry.register("sglang.srt.distributed.parallel_state.GroupCoordinator.__init__", only_gloo, HookType.AROUND)
    HookRegistry.register(f"{_ALLOCATOR}.__init__", allocate_with_triton, HookType.AFTER)
    mixtures.offer_backends()
    drafters.keep_overlap()
    offer_marlin()
    pin_nothing()
    count_reference_ops()
    trace_replays()
    log_triton_variants()


def fork_children():
    """Importing SGLang again in each child is most of an engine's start."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **options: None


def load_as_on_hopper(stock_load, runner):
    """SGLang lays out FP8 weights by what the GPU can do, and rounds them with a kernel of its own."""
    from sglang.srt.layers.quantization import fp8, modelopt_quant, utils

    if runner.server_args.speculative_algorithm and not runner.is_draft_worker:
        drafters.allow_drafts()
    fp8.cutlass_fp8_supported = modelopt_quant.cutlass_fp8_supported = lambda: True
    fp8.per_token_group_quant_fp8 = lambda weight, group_size: quantize(weight.data)
    utils.scaled_fp8_quant = lambda weight, scale: ((weight / scale).to(torch.float8_e4m3fn), scale)
    with patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)):
        mixtures.load(stock_load, runner)
    for module in runner.model.modules():
        if type(module).__name__ == "Llama4Attention" and module.rotary_emb:  # It needs RoPE to work in place.
            module.rotary_emb.register_forward_hook(
                lambda _, given, out: tuple(map(torch.Tensor.copy_, given[1:], out))
            )


def offer_marlin():
    """Whether Marlin could run a 4-bit checkpoint decides which method SGLang gives its layers."""
    from sglang.srt.layers.quantization import marlin_utils
    from sglang.srt.layers.quantization.awq import awq

    marlin_utils._is_cuda = awq._is_cuda = True
    marlin_utils.get_device_capability = lambda *_: (9, 0)


def take_as_on_cuda(stock_take, runner, *arguments):
    """On CUDA, models go past their children to kernels of SGLang's, which the fusion's probe must not meet."""
    homes = "sglang.srt.models.", "sglang.srt.layers.qk_norm"
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(homes) and "_is_cuda" in vars(module):
                stack.enter_context(patch.object(module, "_is_cuda", True))
                stack.enter_context(patch.object(module, "can_use_fused_inplace_qknorm", lambda *_: True, create=True))
        return stock_take(runner, *arguments)


def capture_graphs(stock_capture, runner, *arguments, **options):
    """Has SGLang run its own CUDA graph runners, on graphs that are recorded on the CPU."""
    from sglang.srt.arg_groups.overrides import resolved_view
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    torch.cuda.CUDAGraph = RecordedGraph
    torch.cpu.graph, torch.cpu.graph_pool_handle = record, lambda: (0, 0)
    torch.cpu.is_current_stream_capturing = lambda: False
    sys.modules["sglang.srt.compilation.weak_ref_tensor"] = SimpleNamespace(weak_ref_tensors=lambda tensor: tensor)
    op = getattr(torch.ops.sglang, "unified_attention_with_output", None)  # Python, but registered for CUDA only.
    if op and not runner.is_draft_worker:
        torch.library.impl(op.default.name(), "CPU", partial(op.default.redispatch, DispatchKeySet(DispatchKey.CUDA)))
    for name, module in list(sys.modules.items()):
        if name.startswith(_EXECUTOR) and "get_available_gpu_memory" in vars(module):
            module.get_available_gpu_memory = lambda *arguments, **options: 80.0
    # SGLang skips the capture if the device equals the string "cpu".
    with patch.object(runner, "device", torch.device("cpu")):
        stock_capture(runner, capture_decode_cuda_graph=False)
    decodes = runner.is_generation and not runner.is_draft_worker  # A draft model has runners of its own.
    if decodes and resolved_view(runner.server_args).cuda_graph_config.decode.backend != "disabled":
        runner.decode_cuda_graph_runner = DecodeCudaGraphRunner(runner)


def only_gloo(stock_init, *arguments, **options):
    stock_init(*arguments, **options | dict(use_pynccl=False, use_custom_allreduce=False))
    if torch.distributed.get_world_size() > 1:
        torch.compiler.set_stance("force_eager")  # A sharded embedding would compile its mask.


def allocate_with_triton(_, allocator, *arguments, **options):
    """Off a GPU, a later release would hand out pages in plain torch."""
    if hasattr(allocator, "use_triton_kernels"):
        allocator.use_triton_kernels = True
    if hasattr(allocator, "supports_fused_decode_write"):
        allocator.supports_fused_decode_write = True


def pin_nothing():
    """SGLang's LoRA asks for pinned memory, which needs a driver."""

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def count_reference_ops():
    """The library counts only launches, and on the CPU it checks the arguments and launches nothing."""
    check = library.entry_point
    library.entry_point = lambda name: lambda *arguments: check(name)(*arguments) or True


def log_triton_variants():
    """Prints a line wherever a GPU would compile. Triton's own binder says which launches share their code."""
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, create_function_from_signature

    stock_run, seen = InterpretedFunction.run, set()

    @cache
    def binder(kernel):
        compiled = JITFunction(kernel.fn, **kernel.kwargs)
        return create_function_from_signature(compiled.signature, compiled.params, CUDABackend)

    def run(kernel, *arguments, grid, warmup, **options):
        variant = f"{kernel.fn.__name__} {binder(kernel)(*arguments, **options)[1]}"
        if variant not in seen:
            seen.add(variant)
            print("Triton compiles", variant, flush=True)
        return stock_run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    InterpretedFunction.run = run


def trace_replays():
    """A trace holds the ops of each replayed graph, as a GPU's would hold their kernels."""

    def stop(probe, path):
        ops = [(launch, name) for launch, names in enumerate(RecordedGraph.replayed) for name in names]
        events = [
            {"cat": "kernel", "name": name, "ts": time, "dur": 1, "args": {"correlation": launch}}
            for time, (launch, name) in enumerate(ops)
        ]
        if probe.rank == 0:
            Path(path).write_text(json.dumps({"traceEvents": events}))

    Probe.probe_device = lambda probe: "CPU"
    Probe.probe_start_trace = lambda probe: RecordedGraph.replayed.clear()
    Probe.probe_stop_trace = stop
