"""Builds a model in vLLM with no weights, so that the plugin itself prints which layers it takes.

Runs in a process of its own, as `python -m fastbackend.doctor.vllm_dry_run MODEL STORE_FILE`.
"""

import logging
import sys
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.worker_base import WorkerBase

from fastbackend.ops.chips import HOPPER


class _Worker(WorkerBase):
    def load_model(self) -> None:
        config = self.vllm_config
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, backend="gloo")
            ensure_model_parallel_initialized(1, 1)
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                self._model = initialize_model(vllm_config=config)

    def get_model(self) -> Any:
        return self._model

    def get_draft_model(self) -> None:
        return None


def _pretend_hopper() -> None:
    current_platform.device_type = "cpu"
    current_platform.get_device_capability = lambda device_id=0: DeviceCapability(*HOPPER)
    current_platform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()


def _main(model: str, store: str) -> None:
    if not current_platform.is_cuda():
        _pretend_hopper()
    # vLLM would import itself again in a second interpreter, only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    config = EngineArgs(model=model, skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
    # Whatever the user's settings for vLLM's log.
    logger = logging.getLogger("vllm.fastbackend")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    _Worker(config, 0, 0, f"file://{store}").load_model()


if __name__ == "__main__":
    _main(*sys.argv[1:])
