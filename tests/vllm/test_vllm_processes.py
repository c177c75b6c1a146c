"""Workers in fresh interpreters, started from a pickled configuration as vLLM starts them."""

import pickle
import sys

import pytest
import torch
from fp8_formats import FORMATS, ROUNDING
from vllm_platform import present_cpu_as_hopper


def run_rank(rank, folder):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    config, reference, rounding = pickle.loads((folder / "arguments").read_bytes())
    if hasattr(config, "logging_config"):  # From 0.35 on, importing vLLM does not set up its log.
        from vllm.logger import configure_logging

        configure_logging(config.logging_config)
    present_cpu_as_hopper(pytest.MonkeyPatch())
    worker = WorkerWrapperBase(rpc_rank=rank)
    assert "fastbackend" not in sys.modules
    worker.init_worker([dict(vllm_config=config, rank=rank, store=f"file://{folder}/store")] * 2)
    worker.load_model()

    from vllm_engine import assert_matches_transformers

    assert_matches_transformers(worker.worker, reference, rounding)


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs both ranks on the CPU, which vLLM does not do beside a GPU")
@pytest.mark.parametrize("linear", ["linear", "FP8 linear"])
def test_tensor_parallel_workers_load_the_plugin_and_print_one_line(checkpoint, monkeypatch, tmp_path, capfd, linear):
    from test_vllm_fp8 import quantized
    from vllm_engine import engine_config

    if linear == "linear":
        folder, rounding = checkpoint(), None
    else:  # With fixed scales, the layers that sum across ranks are handed e4m3.
        folder, rounding = quantized(checkpoint, *FORMATS["static"]), ROUNDING
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND")
    options = dict(attention_backend="CUSTOM", tensor_parallel_size=2, worker_cls="vllm_engine.Worker")
    config = engine_config(folder, **options)
    (tmp_path / "arguments").write_bytes(pickle.dumps((config, checkpoint.reference, rounding)))
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    [line] = [line for line in "".join(capfd.readouterr()).splitlines() if "fastbackend took" in line]
    taken = f"attention x2, {linear} x8, LM head x1, RoPE+KV write x2, gate/up+SiLU x2"
    assert f"{taken}. Left to stock: add+RMSNorm" in line
