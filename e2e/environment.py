"""What the end-to-end tests take from environment variables."""

import json
import os
from pathlib import Path

from fastbackend.engines.support import ENGINE_NAMES

ENGINE = os.environ.get("FASTBACKEND_E2E_ENGINE", "vllm")
if ENGINE not in ENGINE_NAMES:
    raise ValueError(f"FASTBACKEND_E2E_ENGINE must be {' or '.join(ENGINE_NAMES)}, got {ENGINE!r}")
SMOLLM2 = os.environ.get("FASTBACKEND_E2E_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENGINE_ARGUMENTS = json.loads(os.environ.get("FASTBACKEND_E2E_ENGINE_ARGS", "{}"))
CASE_NAMES = list(dict.fromkeys(filter(None, os.environ.get("FASTBACKEND_E2E_CASES", "").split(","))))
# A few more engines than cores finish sooner than a second round would.
JOBS = int(os.environ.get("FASTBACKEND_E2E_JOBS", len(os.sched_getaffinity(0)) * 5 // 4))
OUTPUT = os.environ.get("FASTBACKEND_E2E_OUTPUT")
TIMEOUT = float(os.environ.get("FASTBACKEND_E2E_TIMEOUT", "600"))

# A reference must be plain PyTorch. Newer Transformers would fetch kernels from the Hub, or fail without that package.
os.environ["USE_HUB_KERNELS"] = "0"
# Otherwise vLLM gives each compiled model a cache of its own, and spends 40 s of every start on the same sampler.
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


def this_folder_on_the_path():
    """The variable that lets an engine's processes import modules of these tests."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)]))}
