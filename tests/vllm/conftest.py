import importlib.metadata
import logging

import pytest
from random_model import save_random_model
from vllm_platform import present_cpu_as_hopper


class NeedsVllm(pytest.Module):
    def collect(self):
        # By distribution, because with tests/ on the path this folder imports as `vllm`.
        if not list(importlib.metadata.distributions(name="vllm")):
            pytest.skip("vllm is not installed", allow_module_level=True)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return NeedsVllm.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def vllm_process(monkeypatch, tmp_path_factory):
    """This process as a vLLM worker that chose us. Without a GPU, its platform is told that the CPU is a Hopper."""
    from vllm.config import model
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm-cache")))
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FASTBACKEND")
    monkeypatch.delenv("FASTBACKEND_DISABLE", raising=False)
    monkeypatch.delenv("FASTBACKEND_PACK", raising=False)
    monkeypatch.delenv("FASTBACKEND_EXPERIMENTAL_SM100", raising=False)
    # A fresh interpreter for each architecture would take most of the suite's time.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    # fp16 allows a tighter bound than bf16, and these models are too small to overflow it.
    monkeypatch.setattr(model, "_FLOAT16_NOT_SUPPORTED_MODELS", {})
    if not current_platform.is_cuda():
        present_cpu_as_hopper(monkeypatch)
    elif not current_platform.is_device_capability(90):
        pytest.skip("vLLM runs on this machine's GPU, which is not a Hopper")


@pytest.fixture
def log_lines(vllm_process, monkeypatch, caplog):
    """What the plugin says, as heard by a handler on vLLM's own logger."""
    # vLLM 0.35 would replace that logger's handlers as it makes its first config.
    monkeypatch.setenv("VLLM_CONFIGURE_LOGGING", "0")
    caplog.set_level(logging.INFO, "vllm")
    lines = []
    handler = logging.Handler()
    handler.addFilter(logging.Filter("vllm.fastbackend"))
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)


@pytest.fixture
def checkpoint(tmp_path):
    """Saves a two-layer model with random weights, and returns its folder. `.reference` is the model in fp32."""

    def save(model_type="llama", **changes):
        save.reference = save_random_model(tmp_path / model_type, model_type, **changes)
        return tmp_path / model_type

    return save
