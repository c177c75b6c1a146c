"""`fastbackend doctor MODEL` builds the model in a process of its own, with or without a GPU."""

import json
import re

import pytest
from fp8_formats import FORMATS, SIZES, quantize_checkpoint
from vllm.utils.flashinfer import has_flashinfer
from vllm_engine import start

from fastbackend.cli import main

EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)


@pytest.fixture
def doctor(monkeypatch, capfd):
    """Not capsys: the first engine of a process asks stdout for its file descriptor."""
    monkeypatch.setattr("fastbackend.cli.doctor.self_test", lambda *_: [])

    def run(*arguments):
        main(["doctor", *map(str, arguments)])
        report = " ".join(capfd.readouterr().out.split())
        end = "ok weights|Problems found|All is well"
        found = re.search(rf" taken (.*) (?:ok|warning) left to stock (.*?) (?:{end})", report)
        assert found, report
        return "fastbackend took: {}. Left to stock: {}.".format(*found.groups())

    return run


def test_says_what_serving_says_of_an_fp8_model(doctor, checkpoint, log_lines):
    folder = checkpoint(**SIZES)
    quantize_checkpoint(folder, checkpoint.reference, *FORMATS["dynamic"])
    settings = dict(kv_cache_dtype="fp8_e4m3", dtype="float16", enforce_eager=True)
    start(folder, **settings)
    assert "FP8 linear x8" in log_lines[0]
    assert [doctor(folder, "--engine-args", json.dumps(settings))] == log_lines


def test_knows_a_four_bit_shape(doctor):
    assert doctor("llama-3.1-8b-int4", "--hf-overrides", '{"num_hidden_layers": 2}') == (
        "fastbackend took: attention x2, INT4 linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, "
        "gate/up+SiLU x2. Left to stock: nothing."
    )


def test_takes_the_flags_of_the_engine_and_counts_experts(doctor, checkpoint):
    folder = checkpoint("qwen3_moe", **EXPERTS, num_hidden_layers=4, head_dim=20, num_key_value_heads=4)
    line = doctor(folder, "-tp", 4, "--pipeline-parallel-size", 2, "--enable-lora", "--kv-cache-dtype", "fp8_e5m2")
    assert "attention x2 (the KV cache is fp8_e5m2)" in line  # the first of two stages
    assert "linear x2 (the input size is not a multiple of 8)" in line  # a quarter of the O projection
    assert ("all-reduce of tensor parallelism" in line) == has_flashinfer()  # vLLM's default on a Hopper
    assert "experts x2 (LoRA)" in line


def test_knows_the_experts_of_gpt_oss(doctor):
    overrides = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    line = doctor("gpt-oss-20b", "-tp", 4, "--enforce-eager", "--hf-overrides", json.dumps(overrides))
    assert line.endswith("FP4 experts x2, routing x2, add+RMSNorm x5, RoPE+KV write x2. Left to stock: nothing.")
