"""Builds a model in vLLM with no weights, so that the plugin itself prints which layers it takes.

Runs in a process of its own, as `python -m fastbackend.doctor.vllm_dry_run STORE_FILE SETTINGS_JSON [FLAG]...`.
"""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.worker_base import WorkerBase

from fastbackend.doctor.vllm_stand_ins import (
    add_lora,
    experts_anywhere,
    marlin_anywhere,
    pretend_first_rank,
    pretend_hopper,
)

_META = torch.device("meta")


class _Worker(WorkerBase):
    def load_model(self, **options: Any) -> None:
        from vllm.model_executor.model_loader.utils import initialize_model

        config = self.vllm_config
        with set_current_vllm_config(config):
            pretend_first_rank(config, self.distributed_init_method)
            with set_default_torch_dtype(config.model_config.dtype), _META:
                self._model = initialize_model(vllm_config=config).eval()
            if config.lora_config:
                self._model = add_lora(self._model, config, _META)

    def get_model(self) -> Any:
        return self._model

    def get_draft_model(self) -> None:
        return None


def _engine_config(settings: dict[str, Any], flags: Sequence[str]) -> VllmConfig:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if flags:
        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
        parser.error = _refuse
        settings = (
            vars(AsyncEngineArgs.from_cli_args(parser.parse_args([f"--model={settings['model']}", *flags]))) | settings
        )
    # With a named executor, vLLM does not count this machine's GPUs.
    arguments = AsyncEngineArgs(**settings | {"distributed_executor_backend": "mp"})
    return arguments.create_engine_config()


def _refuse(message: str) -> None:
    raise ValueError(message)


def _main(store: str, settings: str, *flags: str) -> None:
    if not current_platform.is_cuda():
        pretend_hopper()
    from vllm.model_executor.models import registry

    # vLLM would import itself again in a second interpreter, only to keep CUDA out of this one.
    registry._run_in_subprocess = lambda inspect: inspect()
    config = _engine_config(json.loads(settings), flags)
    # Whatever the user's settings for vLLM's log.
    logger = logging.getLogger("vllm.fastbackend")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    if config.speculative_config and config.speculative_config.draft_model_config is not config.model_config:
        logger.info("fastbackend did not build the drafter")
    try:
        with ExitStack() as stack:
            if not current_platform.is_cuda():
                stack.enter_context(marlin_anywhere())
                stack.enter_context(experts_anywhere())
            _Worker(config, 0, 0, f"file://{store}").load_model()
    except Exception as error:
        if current_platform.is_cuda() or not config.model_config.quantization:
            raise
        raise RuntimeError(
            f"only beside a GPU does vLLM build layers for its own quantized kernels: {error!r}"
        ) from error


if __name__ == "__main__":
    _main(*sys.argv[1:])
