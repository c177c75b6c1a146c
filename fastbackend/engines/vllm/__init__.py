"""The vLLM plugin. Every vLLM process calls `register`; the rest is imported only by a worker that chose us."""

import logging
import os
from functools import partial, wraps
from multiprocessing import parent_process
from typing import Any

from fastbackend.engines.hooks import hook_objection, objection_of
from fastbackend.engines.parts import disabled_parts, packs_weights
from fastbackend.engines.support import experimental_sm100

_SELECTOR = "VLLM_ATTENTION_BACKEND"
_BACKEND = f"{__name__}.backend.Backend"

_REGISTRATION_HOOKS = (
    "vllm.envs:environment_variables",
    "vllm.v1.attention.backends.registry:register_backend",
    "vllm.v1.attention.backends.registry:AttentionBackendEnum.CUSTOM.is_overridden",
    "vllm.v1.worker.worker_base:WorkerBase.load_model",
    "vllm.v1.worker.worker_base:WorkerBase.get_model",
)

# vLLM gives a handler only to loggers below its own.
logger = logging.getLogger("vllm.fastbackend")


def register() -> None:
    if objection := hook_objection(*_REGISTRATION_HOOKS):
        if _named_in_environment() and parent_process() is None:
            _say_nothing_is_taken(objection)
        return  # vLLM refuses CUSTOM itself, since nothing is registered.

    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    from vllm.v1.worker.worker_base import WorkerBase

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, _BACKEND)
    if _named_in_environment():
        # vLLM warns about VLLM_ variables that are not in its table, and on request refuses to start.
        envs.environment_variables[_SELECTOR] = partial(os.getenv, _SELECTOR)
        # A typing error is reported here, before the engine's processes start.
        disabled_parts()
        experimental_sm100()
        packs_weights()

    stock_init = WorkerBase.__init__

    # The first place that sees the engine's configuration in every process that will hold a model.
    @wraps(stock_init)
    def init(worker: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(worker, *args, **kwargs)
        config = worker.vllm_config
        if (_named_in_environment() or _slots(config)) and (objection := objection_of(_attach, worker)):
            give_up_slots(config)
            if worker.rank == 0:
                _say_nothing_is_taken(objection)

    WorkerBase.__init__ = init


def _attach(worker: Any) -> None:
    from fastbackend.engines.vllm.loading import attach

    attach(worker)


def _say_nothing_is_taken(objection: str) -> None:
    logger.warning("fastbackend took: nothing. Left to stock: everything (%s).", objection)


def is_our_slot(backend: Any) -> bool:
    """Whether this member of vLLM's backend enum is CUSTOM, and no other plugin holds that name."""
    return getattr(backend, "name", None) == "CUSTOM" and backend.get_path() == _BACKEND


def chosen_for_all_layers(config: Any) -> bool:
    return _named_in_environment() or is_our_slot(config.attention_config.backend)


def _slots(config: Any) -> list[tuple[dict[str, Any], str]]:
    """Each setting that names us: for the model, for one kind of layer, or for the drafter.

    Stock engines come through here too, so nothing is taken for granted.
    """
    attention, drafter = (getattr(config, name, None) for name in ("attention_config", "speculative_config"))
    tables = [getattr(settings, "__dict__", {}) for settings in (attention, drafter)]
    tables.append(getattr(attention, "backend_per_kind", {}))
    return [(table, key) for table in tables for key, value in table.items() if is_our_slot(value)]


def give_up_slots(config: Any) -> None:
    """Let vLLM choose its attention wherever we were named."""
    for table, key in _slots(config):
        table[key] = None


def _named_in_environment() -> bool:
    return os.environ.get(_SELECTOR, "").upper() == "FASTBACKEND"
