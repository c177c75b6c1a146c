"""The plugin under vLLM's torch.compile, and the key of its cache."""

import os
import re
from pathlib import Path

import pytest
import torch
import vllm
from test_vllm_models import GEMMA4
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter
from vllm_engine import assert_matches_transformers, start


def start_compiled(model, dtype="float16", **compilation):
    torch._dynamo.reset()
    # vLLM imports these passes only beside a GPU.
    passes = dict(fuse_rope_kvcache_cat_mla=False, fuse_norm_quant=False, fuse_act_quant=False)
    options = dict(
        mode=3, backend="inductor", cudagraph_mode="NONE", compile_sizes=[], pass_config=passes, **compilation
    )
    return start(model, dtype=dtype, enforce_eager=False, compilation_config=options)


def assert_only_the_first_piece_computes():
    """Before the first attention come the embedding, and in Transformers' models the step's cosines and sines."""
    sources = (path.read_text() for path in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.py"))
    graphs = [source.partition("def call(")[2] for source in sources]
    later = "".join(g.partition("vllm_rope_attention")[2] if "embedding" in g else g for g in graphs)
    launches = re.findall(
        r"^ +(?:\w+ = )?(torch\.ops\.\w+|extern_kernels|cpp_fused|triton_|\w+\.copy_)", later, re.MULTILINE
    )
    assert set(launches) == {"torch.ops.fastbackend"}


@pytest.fixture(autouse=True)
def inductor_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))  # vLLM overwrites it for good.


@pytest.mark.parametrize(("splitting_ops", "pieces"), [(None, 3), ([], 1)], ids=["piecewise", "whole"])
def test_inductor_adds_nothing_to_a_layer_and_its_cache_reloads(checkpoint, splitting_ops, pieces):
    model = checkpoint("qwen3")
    with compilation_counter.expect(num_piecewise_capturable_graphs_seen=pieces, num_aot_artifacts_saved=1):
        assert_matches_transformers(start_compiled(model, splitting_ops=splitting_ops), checkpoint.reference)
    assert_only_the_first_piece_computes()
    with compilation_counter.expect(num_aot_artifacts_loaded=1, num_aot_compiles=0):
        assert_matches_transformers(start_compiled(model, splitting_ops=splitting_ops), checkpoint.reference)


@pytest.mark.skipif(vllm.__version_tuple__ < (0, 35), reason="Llama is vLLM's own, and compiles as Qwen3 does")
def test_inductor_adds_nothing_to_a_layer_of_transformers(checkpoint):
    with compilation_counter.expect(num_piecewise_capturable_graphs_seen=3):
        assert_matches_transformers(start_compiled(checkpoint()), checkpoint.reference)
    assert_only_the_first_piece_computes()


def test_gemmas_two_norms_stay_one_launch(checkpoint):
    worker = start_compiled(checkpoint("gemma3_text"))
    assert_matches_transformers(worker, checkpoint.reference)
    assert_only_the_first_piece_computes()


def test_norms_between_other_arithmetic_are_left_to_the_compiler(checkpoint, log_lines):
    """Gemma 4 ends a layer with a norm, an add and a scale, and begins the next with a norm."""
    start_compiled(checkpoint("gemma4_text", **GEMMA4))
    assert "(the compiler fuses them with the operations next to them)" in log_lines[0]
    assert "RoPE+KV write x2, gate/up+GELU x2" in log_lines[0]


def test_each_choice_has_its_own_cache_key(checkpoint, monkeypatch):
    model = checkpoint()

    def key(disable="", **options):
        monkeypatch.setenv("FASTBACKEND_DISABLE", disable)
        return str(aot_compile_hash_factors(start(model, **options).vllm_config))

    disabled = ["", "attention", "linear", "fusion", "linear,fusion"]
    keys = [key(parts) for parts in disabled]
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    stock = key()
    keys += [key(parts, attention_backend="CUSTOM") for parts in disabled]
    assert len({stock, *keys}) == 1 + len(keys)
    assert key() == stock
