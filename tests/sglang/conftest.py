import importlib.metadata
import os
from pathlib import Path

import pytest
from random_model import save_random_model

_PLUGIN = Path(__file__).with_name("cpu_hopper")


class NeedsSglang(pytest.Module):
    def collect(self):
        # By distribution, because with tests/ on the path this folder imports as `sglang`.
        if not list(importlib.metadata.distributions(name="sglang")):
            pytest.skip("sglang is not installed", allow_module_level=True)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return NeedsSglang.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def cpu_environment():
    """For a process in which SGLang runs on the CPU, and takes it for a Hopper."""
    # Without cached bytecode, each start would compile all of SGLang again.
    dropped = "FASTBACKEND_", "PYTHONDONTWRITEBYTECODE"
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLUGIN), os.environ.get("PYTHONPATH")])),
        "PYTHONSAFEPATH": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "TRITON_INTERPRET": "1",  # SGLang allocates pages with Triton kernels.
    }


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Saves a two-layer model with random weights, and returns its folder and the model in fp32."""

    def save(model_type="llama", **changes):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_random_model(folder, model_type, **changes)

    return save
