"""What is left to stock code when a release lacks something, or a method is not the one that we know."""

import logging
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from sglang.srt.layers import logits_processor
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsLinearMethod
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW8A8Fp8
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import nn

from fastbackend.engines.sglang import arguments, fusion, linear, loading, norms


def bare(kind, **attributes):
    """SGLang's constructors need a process group, or a GPU."""
    made = kind.__new__(kind)
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def plain_linear():
    return bare(LinearBase, quant_method=UnquantizedLinearMethod(), weight=torch.randn(16, 32).bfloat16())


def compressed_linear(method=CompressedTensorsLinearMethod, scale_dtype=torch.float32, kind=LinearBase):
    tensors = dict(weight=torch.zeros(16, 32, dtype=torch.float8_e4m3fn).t(), input_scale=None)
    tensors |= dict(weight_scale=torch.ones(16, 1, dtype=scale_dtype), orig_dtype=torch.bfloat16)
    return bare(kind, quant_method=bare(method), scheme=bare(CompressedTensorsW8A8Fp8), **tensors)


@pytest.fixture
def start(monkeypatch, caplog):
    """Returns the backend and the start-up line for a model of these modules, with a runner that has nothing else."""
    monkeypatch.setattr(arguments, "capability", lambda *_: (9, 0))
    monkeypatch.setattr(linear, "resolved", lambda _: SimpleNamespace(speculative_algorithm=None))
    monkeypatch.setattr(loading, "_is_first_rank", lambda: True)
    monkeypatch.setitem(ATTENTION_BACKENDS, "fa3", lambda runner: "FA3")

    def start(*modules, attention="off"):
        runner = SimpleNamespace(model=nn.ModuleList(modules), device="cpu", gpu_id=0, server_args=None)
        with caplog.at_level(logging.INFO, "fastbackend"):
            backend = loading.make_backend(runner, dict(attention=attention, linear=None, fusion="off", experts="off"))
        [line] = caplog.messages
        return backend, line

    return start


def test_a_runner_that_our_backend_cannot_read_gets_the_stock_one(start):
    backend, line = start(RadixAttention(4, 64, 1.0, 4, 0), plain_linear(), attention=None)
    assert backend == "FA3"
    assert line.startswith("fastbackend took: linear x1. Left to stock: attention x1 (fastbackend cannot attach")


def test_a_name_that_is_gone_costs_only_its_part(start, monkeypatch):
    monkeypatch.delattr(logits_processor, "LogitsProcessor")
    monkeypatch.delitem(sys.modules, linear.__name__)
    backend, line = start(layer := plain_linear())
    assert backend == "FA3" and type(layer.quant_method) is UnquantizedLinearMethod
    assert "linear x1 (fastbackend cannot attach to this release: cannot import name 'LogitsProcessor'" in line


def test_counts_the_layers_that_no_part_looks_at(start):
    names = "RadixLinearAttention", "MambaMixer2"
    _, line = start(*(type("Subclass", (type(name, (nn.Module,), {}),), {})() for name in names))
    assert "recurrent mixer x2 (fastbackend has no kernel for them)" in line


def test_a_method_that_may_do_more_than_multiply_is_kept(start, monkeypatch):
    rotating = type("RotatingMethod", (CompressedTensorsLinearMethod,), {})
    patched, hooked = compressed_linear(), plain_linear()
    patched.scheme.apply_weights = lambda *_, **__: None
    monkeypatch.setattr(UnquantizedLinearMethod, "apply", UnquantizedLinearMethod.apply)  # Undoes the hook.
    target = f"{UnquantizedLinearMethod.__module__}.UnquantizedLinearMethod.apply"
    HookRegistry._apply_target(target, [(HookType.BEFORE, lambda *_: None, None)])
    layers = (
        compressed_linear(),
        compressed_linear(rotating),
        patched,
        hooked,
        compressed_linear(scale_dtype=torch.int32),
    )
    assert start(*layers)[1] == (
        "fastbackend took: FP8 linear x1. Left to stock: linear x1 (run by RotatingMethod); "
        "FP8 linear x1, linear x1 (another plugin has changed its method); "
        "FP8 linear x1 (the scales are laid out for another kernel); fusion x1 (off)."
    )


def test_a_layer_that_is_given_its_output_runs_on_ours_too(start, monkeypatch):
    start(layer := plain_linear())
    x, out = torch.randn(3, 32).bfloat16(), torch.empty(3, 16, dtype=torch.bfloat16)
    monkeypatch.setattr(linear, "linear", ours := Mock(wraps=linear.linear))
    assert layer.quant_method.apply_into(layer, x, out, bias=None) is out
    ours.assert_called_once()
    torch.testing.assert_close(out, x @ layer.weight.T)


def test_fusion_skips_only_a_method_that_is_ours(start):
    rotating = type("RotatingMethod", (CompressedTensorsLinearMethod,), {})
    methods = CompressedTensorsLinearMethod, rotating, CompressedTensorsLinearMethod
    layers = [compressed_linear(method, kind=ColumnParallelLinear) for method in methods]
    for layer in layers:
        vars(layer).update(gather_output=False, skip_bias_add=False, output_size_per_partition=16)
    layers[2].register_forward_pre_hook(lambda *_: None)
    start(*layers)
    engine = fusion._Sglang(SimpleNamespace(dtype=torch.bfloat16), SimpleNamespace(speculative_algorithm=None), None)
    assert [engine.projection(layer).takes_e4m3 for layer in layers] == [True, False, False]


@pytest.mark.parametrize(("scale", "expected"), [(None, "ours"), (torch.ones(1), "stock")])
def test_a_norm_keeps_the_rounding_that_sglang_fuses_into_it(scale, expected):
    norm = RMSNorm(32).bfloat16()
    described = norms.describe_norm(norm)
    norm.forward = lambda x, quant_linear: "stock"
    described.install()
    result = norm(torch.randn(3, 32).bfloat16(), quant_linear=SimpleNamespace(input_scale=scale))
    assert ("ours" if isinstance(result, torch.Tensor) else result) == expected
