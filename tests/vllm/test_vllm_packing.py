"""FASTBACKEND_PACK=1 under vLLM's loaders, reloads, LoRA and compiler."""

import re

import pytest
import torch
from random_model import save_random_model
from safetensors.torch import load_file, save_file
from test_vllm_compile import assert_only_the_first_piece_computes, inductor_cache, start_compiled  # noqa: F401
from test_vllm_fusion import lora
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import ShardedStateLoader, reload
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_engine import DEVICE, assert_close, assert_matches_transformers, logits_of, start

from fastbackend.engines.held import is_packed

BF16 = dict(dtype="bfloat16")
ALL_PACKED = r"Left to stock: nothing\. Weights: packed x9, from 0\.5 MiB to 0\.4 MiB\.$"


@pytest.fixture(autouse=True)
def pack(vllm_process, monkeypatch):
    monkeypatch.setenv("FASTBACKEND_PACK", "1")


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        return op(*args, **kwargs or {})


def weights_in(folder):
    return {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}


def prune(folder, name):
    weights = weights_in(folder)
    weights[name][:, ::2] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def reload_from(worker, folder):
    """As vLLM's runner does it."""
    model = worker.model
    assert not hasattr(reload, "direct") or not reload.direct.reloads_directly(model)
    with set_current_vllm_config(worker.vllm_config):
        reload.initialize_layerwise_reload(model)
        model.load_weights(weights_in(folder).items())
        reload.finalize_layerwise_reload(model, worker.model_config)


def packed_tensors(worker):
    layers = filter(is_packed, worker.model.modules())
    return [tensor for layer in layers for tensor in (layer.packed_data, layer.packed_extra)]


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_only_packed_weights_are_kept_and_multiplied(checkpoint, log_lines, monkeypatch, model_type):
    folder = checkpoint(model_type)
    worker = start(folder, **BF16)
    with Ops() as ops:
        packed = logits_of(worker)
    assert {name for name in ops.names if "gemm" in name} == {"fastbackend::packed_gemm"}
    [line] = log_lines  # and no warning about a direct read
    assert re.search(ALL_PACKED, line) and "gate/up+SiLU x2" in line
    weights = [layer.weight for layer in worker.model.modules() if is_packed(layer)]
    assert all(weight.untyped_storage().nbytes() < 0.8 * weight.nbytes for weight in weights)

    monkeypatch.delenv("FASTBACKEND_PACK")
    plain = logits_of(start(folder, **BF16))
    assert_close(packed, plain, torch.bfloat16)
    assert DEVICE.type == "cuda" or torch.equal(packed, plain)  # A GPU may sum in another order.


def test_without_the_setting_the_line_says_what_it_would_save(checkpoint, log_lines, monkeypatch):
    monkeypatch.delenv("FASTBACKEND_PACK")
    worker = start(checkpoint("qwen3", vocab_size=2**15), **BF16)
    assert log_lines[0].endswith("Left to stock: nothing. FASTBACKEND_PACK=1 would save about 1.9 MiB of weights.")
    assert not packed_tensors(worker)


def test_what_stays_plain_is_counted(checkpoint, log_lines):
    folder = checkpoint(tie_word_embeddings=True)
    prune(folder, "model.layers.1.mlp.down_proj.weight")
    checkpoint.reference.model.layers[1].mlp.down_proj.weight.data[:, ::2] = 0
    assert_matches_transformers(start(folder, **BF16), checkpoint.reference)
    assert re.search(r"packed x7, .*; plain x1 \(it packs badly\); plain x1 \(tied to another layer\)\.$", log_lines[0])


def test_fp16_blackwell_and_an_fp32_head_stay_plain(checkpoint, log_lines, monkeypatch):
    folder = checkpoint()
    start(folder)
    start(folder, hf_overrides={"head_dtype": "float32"}, **BF16)
    monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", "1")
    monkeypatch.setattr(current_platform, "get_device_capability", lambda device_id=0: DeviceCapability(10, 0))
    start(folder, **BF16)
    assert log_lines[0].endswith("Weights: plain x9 (only bf16 can be packed).")
    assert "packed x8" in log_lines[1] and log_lines[1].endswith("plain x1 (the head computes in torch.float32).")
    assert log_lines[2].endswith("Weights: plain x9 (packed weights need compute capability 9.0).")


def test_real_weights_replace_dummy_ones_in_place(checkpoint, log_lines):
    folder = checkpoint()
    worker = start(folder, load_format="dummy", **BF16)
    assert re.search(ALL_PACKED, log_lines[0])
    captured = packed_tensors(worker)
    for _ in range(2):
        reload_from(worker, folder)
        assert_matches_transformers(worker, checkpoint.reference)
        assert list(map(id, packed_tensors(worker))) == list(map(id, captured))
        for tensor in captured:  # as after a sleep at level 2
            tensor.random_()
    assert len(log_lines) == 1


def test_a_reload_that_does_not_fit_is_refused(checkpoint):
    worker = start(folder := checkpoint("qwen3"), **BF16)
    prune(folder, "model.layers.0.self_attn.o_proj.weight")
    with pytest.raises(ValueError, match=r"model\.layers\.0\.self_attn\.o_proj\.weight do not fit"):
        reload_from(worker, folder)


def test_saving_the_sharded_state_is_refused(checkpoint, tmp_path):
    worker = start(checkpoint("qwen3"), **BF16)
    with pytest.raises(RuntimeError, match=r"is packed, so data_ptr cannot work on it: unset FASTBACKEND_PACK"):
        ShardedStateLoader.save_model(worker.model, str(tmp_path))


def test_lora_adds_to_the_packed_product(checkpoint, log_lines, monkeypatch):
    def logits():
        return logits_of(start(folder, lambda model: lora(*model.model.layers), **BF16))

    folder = checkpoint("qwen3")
    packed = logits()
    assert len(log_lines) == 1 and "(LoRA). Weights: packed x9," in log_lines[0]
    monkeypatch.delenv("FASTBACKEND_PACK")
    assert_close(packed, logits(), torch.bfloat16)


def test_compiles_to_our_kernels_alone_and_its_cache_reloads(checkpoint, log_lines):
    folder = checkpoint("qwen3")
    for counts in dict(num_aot_artifacts_saved=1), dict(num_aot_artifacts_loaded=1, num_aot_compiles=0):
        with compilation_counter.expect(**counts):
            assert_matches_transformers(start_compiled(folder, dtype="bfloat16"), checkpoint.reference)
    assert_only_the_first_piece_computes()
    assert len(log_lines) == 2 and re.search(ALL_PACKED, log_lines[1])


def test_the_cache_key_follows_the_setting_and_the_layouts(tmp_path, monkeypatch):
    def key():
        return str(aot_compile_hash_factors(start(tmp_path, **BF16).vllm_config))

    save_random_model(tmp_path, "qwen3")
    packed, again = key(), key()
    prune(tmp_path, "model.layers.0.mlp.down_proj.weight")
    partly = key()
    monkeypatch.delenv("FASTBACKEND_PACK")
    assert packed == again and len({packed, partly, key()}) == 3
