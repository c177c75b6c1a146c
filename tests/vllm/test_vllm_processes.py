"""Workers in fresh interpreters, started from a pickled configuration as vLLM starts them."""

import pickle
import sys

import four_bit_formats
import pytest
import torch
from fp8_formats import FORMATS, ROUNDING, SIZES, quantize_checkpoint
from moe_models import FAMILIES, assert_most_rows_close, quantize_gpt_oss, save_mixture
from random_model import save_random_model
from vllm_platform import present_cpu_as_hopper

TENSOR, PIPELINE = dict(tensor_parallel_size=2), dict(pipeline_parallel_size=2)
SPLIT = "attention x2, linear x8, LM head x1, add+RMSNorm x5, RoPE+KV write x2, gate/up+SiLU x2. Left to stock: nothing"
FP8_SPLIT = "gate/up+SiLU x2, RMSNorm+quantize x4. Left to stock: nothing"
FOUR_BITS = {"AWQ": four_bit_formats.awq(32), "NVFP4": four_bit_formats.NVFP4}
# The model, its format, how it is split, and what the first rank says. With fixed scales the layers that sum
# across ranks are handed e4m3 by the kernel before, and with blocks by `quantize`.
CASES = [
    ("llama", None, TENSOR, SPLIT),
    # Half of a down projection is too narrow to shrink.
    ("llama", None, TENSOR | dict(dtype="bfloat16"), "Left to stock: nothing. Weights: packed x7,"),
    ("llama", "static", TENSOR, FP8_SPLIT),
    ("qwen3", "fp8 blocks", TENSOR, FP8_SPLIT),
    ("llama", "AWQ", TENSOR, SPLIT.replace("linear", "INT4 linear")),
    ("llama", "NVFP4", TENSOR, SPLIT.replace("linear", "FP4 linear")),
    ("llama", None, PIPELINE, "add+RMSNorm x2, RoPE+KV write x1, gate/up+SiLU x1. Left to stock: nothing"),
    ("gemma3_text", None, PIPELINE, "RoPE+KV write x1, gate/up+GELU x1. Left to stock: nothing"),
    # Five blocks of 32 for two ranks, and biases that must be added once.
    ("gpt_oss", "experts in MXFP4", TENSOR | dict(dtype="bfloat16"), "FP4 experts x2, routing x2"),
    ("qwen2_moe", None, TENSOR, ", experts x2, routing x2"),
    ("qwen3_moe", None, TENSOR | dict(enable_expert_parallel=True), ", experts x2, routing x2"),
]


def save(folder, model_type, format):
    if model_type in FAMILIES:
        model = save_mixture(folder, model_type, intermediate_size=160)
        if format:
            quantize_gpt_oss(folder, model)
        return
    model = save_random_model(folder, model_type, **SIZES | dict(intermediate_size=512) if format else {})
    if format in FOUR_BITS:
        four_bit_formats.quantize_checkpoint(folder, model, FOUR_BITS[format])
    elif format:
        quantize_checkpoint(folder, model, *FORMATS[format])


def run_rank(rank, folder):
    from vllm.distributed import destroy_model_parallel
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    configs = pickle.loads((folder / "configs").read_bytes())
    if hasattr(configs[0], "logging_config"):  # From 0.35 on, importing vLLM does not set up its log.
        from vllm.logger import configure_logging

        configure_logging(configs[0].logging_config)
    present_cpu_as_hopper(pytest.MonkeyPatch())
    assert "fastbackend" not in sys.modules
    logits = []
    for config in configs:
        worker = WorkerWrapperBase(rpc_rank=rank)
        worker.init_worker([dict(vllm_config=config, rank=rank, store=f"file://{folder}/store")] * 2)
        from fastbackend.doctor.vllm_stand_ins import experts_anywhere, marlin_anywhere

        with marlin_anywhere(), experts_anywhere():
            worker.load_model()

        from vllm_engine import logits_of

        logits.append(logits_of(worker.worker))
        destroy_model_parallel()
    torch.save(logits, folder / f"logits{rank}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs both ranks on the CPU, which vLLM does not do beside a GPU")
def test_two_workers_agree_with_one_and_print_one_line(monkeypatch, tmp_path, capfd):
    from vllm_engine import assert_close, engine_config, logits_of, start

    from fastbackend.doctor.vllm_stand_ins import experts_anywhere, marlin_anywhere

    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    configs, alone = [], []
    for number, (model_type, format, split, _) in enumerate(CASES):
        folder = tmp_path / str(number)
        save(folder, model_type, format)
        with marlin_anywhere(), experts_anywhere():
            alone.append(logits_of(start(folder, attention_backend="CUSTOM", dtype=split.get("dtype", "float16"))))
        configs.append(engine_config(folder, attention_backend="CUSTOM", worker_cls="vllm_engine.Worker", **split))
    (tmp_path / "configs").write_bytes(pickle.dumps(configs))
    capfd.readouterr()
    monkeypatch.setenv("FASTBACKEND_PACK", "1")  # Only the model in bf16 can be packed.
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)

    lines = [line for line in "".join(capfd.readouterr()).splitlines() if "fastbackend took" in line]
    results = torch.load(tmp_path / "logits1")
    for (model_type, format, split, said), line, logits, wanted in zip(CASES, lines, results, alone, strict=True):
        assert said in line
        dtype = getattr(torch, split.get("dtype", "float16"))
        if model_type in FAMILIES:
            assert_most_rows_close(logits, wanted, 6 * torch.finfo(dtype).eps)
        else:
            assert_close(logits, wanted, dtype, ROUNDING if format in FORMATS else None)
