"""Bad input to the command gets one clear line, before any GPU is needed."""

import os
import subprocess
import sys

import pytest
import torch

from fastbackend.cli import main


def test_without_a_gpu_there_is_one_line():
    command = [sys.executable, "-m", "fastbackend", "bench", "gemm"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith("fastbackend: error: this command needs a Hopper GPU")


@pytest.mark.parametrize(
    "command, message",
    [
        ("bench attention", "the current one is NVIDIA A100"),
        ("tune llama-3.2-1b", "the current one is NVIDIA A100"),
        ("doctor llama-9", "llama-3.1-8b"),
        ("doctor --only norms", "no kernel family is called norms: name any of norm, "),
        ("tune", "name a MODEL or --shapes"),
        ("tune llama-9", "llama-3.1-8b"),
        ("tune owner/name", "not on disk"),
        ("tune llama-3.2-3b --tp 16", "--tp 16 must divide the attention heads of llama-3.2-3b (24)"),
        ("tune llama-3.2-3b --tp 3", "--tp 3 must divide the KV heads"),
        ("tune partial.json", "partial.json: num_attention_heads must be a whole number"),
        ("tune text.json", "text.json is not JSON"),
        ("tune text.safetensors", "text.safetensors is not a safetensors file"),
        ("bench gemm --tp 2", "--tp needs a MODEL"),
        ("bench gemm --shapes 4096", "must be NxK"),
        ("bench gemm --shapes 63x64:gated", "even N"),
        ("bench gemm --plot ratios.txt", "--plot must end in"),
        ("bench attention --cases 8x4096", "REQUESTSxQUERIES/KEYS"),
        ("bench attention --cases 1x9/8", "QUERIES <= KEYS"),
        ("bench attention --heads 12", "heads (12) must be a multiple of KV heads (8)"),
    ],
)
def test_bad_input_is_named(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.chdir(tmp_path)
    for name, text in {"partial.json": '{"hidden_size": 8}', "text.json": "hi", "text.safetensors": "hi"}.items():
        (tmp_path / name).write_text(text)
    assert main(command.split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "command, message",
    [
        ("bench", "required: KERNEL"),
        ("bench gemm -m 0", "at least 1 and at most 2^30, got '0'"),
        ("bench gemm --json no/such/folder.json", "a folder that exists"),
    ],
)
def test_bad_options_are_refused_while_parsing(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err
