"""FASTBACKEND_PACK=1 in SGLang's own scheduler, with its graphs and its updates of weights."""

import shutil
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang_engine import CHUNK, NO_GRAPHS, assert_matches_transformers, running, start_up_line, texts

from fastbackend.compare.trace import graph_replays

BF16 = dict(dtype="bfloat16", pack=True)
ROUNDING = 0.04
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def llama(checkpoint):
    return checkpoint(intermediate_size=256)


def changed_copy(source, folder, change):
    shutil.copytree(source, folder)
    weights = {name: change(name, tensor) for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def assert_serves(engine, reference, seed):
    requests, kernels = engine.call("trace", "score", texts(CHUNK + 50, 20, 7, seed=seed), [4, 14, 9], True)
    assert_matches_transformers(requests, reference, ROUNDING)
    assert "direct read" not in engine.log.read_text()
    return kernels


def test_real_weights_replace_dummy_ones_under_captured_graphs(llama, cpu_environment, tmp_path):
    folder, reference = llama
    pruned = changed_copy(
        folder, tmp_path / "pruned", lambda name, x: x * (torch.arange(x.shape[-1]) % 2) if name == DOWN else x
    )
    with running(folder, cpu_environment, load_format="dummy", **BF16) as engine:
        assert start_up_line(engine).endswith(
            "gate/up+SiLU x2. Left to stock: nothing. Weights: packed x9, from 0.6 MiB to 0.5 MiB."
        )
        assert engine.call("update_weights", str(folder))[0]
        replays = graph_replays(assert_serves(engine, reference, seed=0))
        assert {kernel.name for replay in replays for kernel in replay if "gemm" in kernel.name} == {
            "fastbackend::packed_gemm"
        }
        if not version("sglang").startswith("0."):  # These exit after any update that fails.
            updated, message = engine.call("update_weights", str(pruned))
            assert not updated and f"{DOWN} do not fit" in message


def test_two_ranks_with_lora(llama, cpu_environment):
    lora = dict(enable_lora=True, lora_backend="torch_native", max_lora_rank=8, lora_target_modules=["all"])
    with running(llama[0], cpu_environment, tp_size=2, **BF16, **NO_GRAPHS, **lora) as engine:
        line = start_up_line(engine)
        assert "Weights: packed x8," in line and line.endswith("plain x1 (LoRA reads the head directly).")
        assert_serves(engine, llama[1], seed=1)
        assert "packed_gemm" in engine.call("describe")["launches"]
