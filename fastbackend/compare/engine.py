"""A vLLM or SGLang engine in a child process, as the parent sees it. `driver.py` is the other end."""

import os
import sys
import time
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from fastbackend.bench.experts_shapes import experts_shape
from fastbackend.bench.models import Model
from fastbackend.compare.process import Child, ChildError
from fastbackend.engines.parts import PACK

STOCK, OURS = "stock", "fastbackend"
# The steps between the two, each with the FASTBACKEND_DISABLE that gives it.
PARTS = {"attention": "linear,fusion,experts", "attention+linear": "fusion,experts"}
# One more step, for a model that has experts.
EXPERTS_PARTS = {"all-but-experts": "experts"}


def variant_environment(variant: str, pack: bool = False) -> dict[str, str]:
    # Without PYTHONSAFEPATH, a source tree in the working directory would hide the installed package.
    environment = {**os.environ, "PYTHONSAFEPATH": "1", "VLLM_ATTENTION_BACKEND": "FASTBACKEND"}
    if variant == STOCK:
        del environment["VLLM_ATTENTION_BACKEND"]
    elif variant != OURS:
        environment["FASTBACKEND_DISABLE"] = (PARTS | EXPERTS_PARTS)[variant]
    if pack and variant != STOCK:
        environment[PACK] = "1"
    return environment


def variant_arguments(variant: str, engine: str) -> dict[str, Any]:
    """vLLM's backend is chosen by the environment, and SGLang's by an argument."""
    return {"attention_backend": "fastbackend"} if engine == "sglang" and variant != STOCK else {}


def model_arguments(model: Model, cache_gib: float | None, engine: str) -> dict[str, Any]:
    """Engine arguments for timing this model: its defaults, and with `cache_gib` a KV cache of that size."""
    dummy = {} if model.has_weights else {"load_format": "dummy", "skip_tokenizer_init": True}
    if engine == "vllm":
        cache = {} if cache_gib is None else fixed_cache_arguments(cache_gib)
        return {"model": model.location} | dummy | cache
    cache = {} if cache_gib is None else sglang_cache_arguments(int(cache_gib * 2**30) // _token_bytes(model))
    return {"model": model.location} | dummy | cache


def has_experts(model: Model) -> bool:
    """As far as a config on this machine tells."""
    return model.folder is not None and experts_shape(model.location) is not None


def _token_bytes(model: Model) -> int:
    """Of 16-bit keys and values, over all layers and GPUs."""
    from transformers import AutoConfig  # Both engines bring it.

    config = AutoConfig.from_pretrained(model.location).get_text_config()
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 4 * config.num_hidden_layers * getattr(config, "num_key_value_heads", config.num_attention_heads) * head_size


def sglang_cache_arguments(tokens: int) -> dict[str, Any]:
    """SGLang's arguments for sharing a GPU. It takes the lesser of the two limits, and the first is meant to bind."""
    return {"max_total_tokens": tokens, "mem_fraction_static": 0.95}


def fixed_cache_arguments(gib: float) -> dict[str, Any]:
    """vLLM's arguments for sharing a GPU.

    A fixed cache skips vLLM's memory profiling, which other processes would upset. The utilization is then only
    compared with the free memory at start-up.
    """
    return {"kv_cache_memory_bytes": int(gib * 2**30), "gpu_memory_utilization": 0.02}


class Engine:
    """Starts `vllm.LLM` or `sglang.Engine` without waiting for it. `timeout` bounds the start and each later call."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        environment: Mapping[str, str],
        log: Path,
        timeout: float,
        engine: str = "vllm",
    ) -> None:
        self._timeout = timeout
        self._start_deadline: float | None = time.monotonic() + timeout
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", f"fastbackend.compare.{engine}_driver", str(theirs.fileno())]
            self._child = Child(command, environment, log, [theirs.fileno()])
        self._connection.send(dict(arguments))

    def call(self, method: str, *arguments: Any) -> Any:
        """Run a method of `Driver`. After a ChildError the engine is gone."""
        if self._start_deadline is not None:
            self._receive(self._start_deadline, "starting")
            self._start_deadline = None
        # The pipe stays open after the child's death, so a message larger than its buffer would block for ever.
        if self._child.exited():
            raise self.fail(f"exited before {method}")
        self._connection.send((method, arguments))
        return self._receive(time.monotonic() + self._timeout, f"running {method}")

    def _receive(self, deadline: float, doing: str) -> Any:
        self._child.wait_until(self._connection.poll, deadline, doing)
        try:
            succeeded, result = self._connection.recv()
        except (EOFError, OSError):
            succeeded = False
        if not succeeded:
            raise self.fail(f"failed while {doing}")
        return result

    def fail(self, what: str) -> ChildError:
        return self._child.fail(what)

    def close(self) -> None:
        self._child.close()
        self._connection.close()
