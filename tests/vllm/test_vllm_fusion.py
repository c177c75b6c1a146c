"""Fusion must keep whatever a hook, a subclass or a wrapper adds to a model, and keep the fusions around it."""

from types import MethodType, SimpleNamespace

import pytest
import torch
import vllm
from vllm.lora.layers import MergedColumnParallelLinearWithLoRA
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm_engine import assert_close, logits_of, start

from fastbackend.engines.report import Report
from fastbackend.engines.vllm import fusion


def halved(output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


def hook(module):
    module.register_forward_hook(lambda module, args, output: halved(output))


def hooks_on_leaves(first, second):
    hook(first.self_attn.q_norm), hook(first.mlp.gate_up_proj)
    hook(second.self_attn.attn), hook(second.mlp.act_fn)


def hooks_around_fused_modules(first, second):
    hook(first.input_layernorm), hook(first.self_attn.qkv_proj), hook(first.mlp), hook(first.post_attention_layernorm)
    hook(first), hook(second.self_attn), hook(second.mlp.down_proj)


def subclasses(first, second):
    class HalfNorm(RMSNorm):
        def forward(self, *args):
            return halved(super().forward(*args))

    class HalfSilu(SiluAndMul):
        def forward(self, x):
            return halved(super().forward(x))

    first.input_layernorm.__class__ = second.self_attn.k_norm.__class__ = HalfNorm
    second.mlp.act_fn.__class__ = HalfSilu


def clamps(first, second):
    """Far above what this model reaches, as in the models that have one, and in place."""

    def attention(self, positions, hidden_states):
        q, k, v = self.qkv_proj(hidden_states)[0].clamp_(-100, 100).split([self.q_size, *[self.kv_size] * 2], -1)
        return self.o_proj(self.attn(*self.rotary_emb(positions, q, k), v))[0]

    def mlp(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0].clamp(max=100)))[0]

    first.self_attn.forward, second.mlp.forward = MethodType(attention, first.self_attn), MethodType(mlp, second.mlp)


def lora(first, second):
    def add_adapter(output, x, *_):
        output[:, : x.shape[1]] += x
        return output

    layer = first.mlp.gate_up_proj = MergedColumnParallelLinearWithLoRA(first.mlp.gate_up_proj)
    layer.lora_a_stacked = layer.lora_b_stacked = None
    layer.punica_wrapper = SimpleNamespace(add_lora_linear=add_adapter)


def scaled_branch(first, second):
    stock = type(first).forward
    first.forward = MethodType(lambda self, *args, **kwargs: halved(stock(self, *args, **kwargs)), first)


class Mixer(torch.nn.Module):
    """As opaque as experts or a recurrent mixer."""

    def __init__(self, like):
        super().__init__()
        self.gain = torch.nn.Parameter(like.data.flip(0))

    def forward(self, hidden_states, **_):
        return hidden_states * self.gain


def mixer_and_experts(first, second):
    first.self_attn, second.mlp = Mixer(first.input_layernorm.weight), Mixer(second.input_layernorm.weight)


CHANGES = [
    ("qwen3", mixer_and_experts, "add+RMSNorm x5, RoPE+KV write x1, gate/up+SiLU x1. Left to stock: nothing"),
    ("qwen3", hooks_on_leaves, "LM head x1, add+RMSNorm x5. Left"),
    ("qwen3", subclasses, "add+RMSNorm x4, RoPE+KV write x1, gate/up+SiLU x1. Left"),
    ("qwen3", clamps, "add+RMSNorm x5, RoPE+KV write x1, gate/up+SiLU x1. Left"),
    ("qwen3", lora, "add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x1. Left to stock: gate/up+SiLU x1 (LoRA)"),
    ("gemma3_text", hooks_around_fused_modules, "Left to stock: nothing"),
    ("llama", hooks_around_fused_modules, "Left to stock: nothing"),
    ("llama", scaled_branch, "Left to stock: nothing"),
]


@pytest.mark.parametrize(("model_type", "change", "logged"), CHANGES, ids=[f"{m}-{c.__name__}" for m, c, _ in CHANGES])
def test_a_changed_model_computes_what_it_does_unfused(checkpoint, log_lines, monkeypatch, model_type, change, logged):
    def prepare(model):
        change(*model.model.layers)

    folder = checkpoint(model_type)
    fused = logits_of(start(folder, prepare))
    assert logged in log_lines[0]
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_close(fused, logits_of(start(folder, prepare)), torch.float16)


@pytest.mark.parametrize("interleaved", [False, True])
def test_multimodal_rope_reads_each_frequency_from_its_own_row(checkpoint, log_lines, monkeypatch, interleaved):
    def logits():
        rope = dict(rope_type="default", rope_theta=50.0, mrope_section=[7, 5, 4], mrope_interleaved=interleaved)
        worker = start(folder, hf_overrides=dict(rope_parameters=rope))
        run_stage = worker.run_stage
        worker.run_stage = lambda ids, time: run_stage(ids, torch.stack((time, time // 3, time % 7)))
        return logits_of(worker)

    folder = checkpoint("qwen3")
    fused = logits()
    assert "RoPE+KV write x2, " in log_lines[0]
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_close(fused, logits(), torch.float16)


def test_a_norm_that_is_given_fp32_runs_stock_code(checkpoint):
    norm = start(checkpoint("qwen3")).model.model.norm
    x, residual = torch.randn(2, 3, 128, device=norm.weight.device)
    torch.testing.assert_close(norm(x.clone(), residual.clone()), RMSNorm.forward(norm, x, residual))


def test_norms_are_left_to_the_pass_that_fuses_them_with_the_all_reduce(checkpoint, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    worker, report = start(checkpoint()), Report()
    compilation = worker.vllm_config.compilation_config
    compilation.mode, compilation.backend, compilation.pass_config.fuse_allreduce_rms = 3, "inductor", True
    worker.parallel_config.tensor_parallel_size = 2
    fusion.take(list(worker.model.modules()), worker.vllm_config, None, report)
    assert "took: RoPE+KV write x2, gate/up+SiLU x2. Left to stock: add+RMSNorm x5 (vLLM fuses them" in str(report)


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 35), reason="Llama is vLLM's own, whose layers keep their forward")
def test_a_hook_added_later_sees_a_layers_true_output(checkpoint):
    worker, seen = start(checkpoint()), []
    before = logits_of(worker)
    worker.model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output.shape))
    assert_close(logits_of(worker), before, torch.float16)
    assert seen[-1] == (1, 12, 128)


def test_eagle3_gets_the_hidden_states_between_layers(checkpoint, monkeypatch):
    def taps():
        worker = start(folder, lambda model: model.set_aux_hidden_state_layers((0, 1)))
        logits_of(worker)
        return torch.cat([tap[:9] for tap in worker.taps]).float()

    folder = checkpoint()
    fused = taps()
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    assert_close(fused, taps(), torch.float16)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_matching_reads_no_weight_and_draws_no_random_number(checkpoint, monkeypatch, model_type):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    worker, report = start(checkpoint(model_type)), Report()
    state = torch.get_rng_state()
    fusion.take(list(worker.model.to("meta").modules()), worker.vllm_config, None, report)
    assert "RoPE+KV write x2" in str(report) and "Left to stock: nothing" in str(report)
    assert torch.equal(torch.get_rng_state(), state)
