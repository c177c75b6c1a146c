"""Has vLLM's loaders leave packed weights."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform

from fastbackend.engines.held import is_packed
from fastbackend.engines.hooks import replaced
from fastbackend.engines.packing import Rules, load_packed, note_packing
from fastbackend.engines.report import Report
from fastbackend.engines.support import packing_objection
from fastbackend.engines.vllm import logger
from fastbackend.engines.vllm.linear import HeadMethod, LinearMethod, layer_objection
from fastbackend.engines.vllm.versions import maps_weights

_RELOAD_MODE = "VLLM_RELOAD_MODE"


def _rules(config: VllmConfig) -> Rules:
    sharded = ColumnParallelLinear, RowParallelLinear
    return Rules(engine_objection(config), _head_objection(config), sharded, VocabParallelEmbedding, ParallelLMHead)


def engine_objection(config: VllmConfig) -> str | None:
    if maps_weights(config):
        return "the weights are shared with another process"
    if getattr(envs, _RELOAD_MODE, None) == "direct":
        return f"{_RELOAD_MODE}=direct writes into the weights' memory"
    return packing_objection(tuple(current_platform.get_device_capability()))


def _head_objection(config: VllmConfig) -> str | None:
    if config.model_config.head_dtype != config.model_config.dtype:
        return f"the head computes in {config.model_config.head_dtype}"
    return "a drafter may read the head directly" if config.speculative_config else None


@contextmanager
def packing(config: VllmConfig) -> Iterator[None]:
    """Pack each model that is loaded inside this context, in the memory pool and the accounts of its weights."""
    stock_load, rules = BaseModelLoader.load_model, _rules(config)

    @wraps(stock_load)
    def load_model(loader: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> nn.Module:
        if rules.engine_objection:
            return stock_load(loader, vllm_config, *args, **kwargs)  # type: ignore[no-any-return]
        load = partial(stock_load, loader, vllm_config, *args, **kwargs)
        with _reloading_by_layer():
            methods = UnquantizedLinearMethod, UnquantizedEmbeddingMethod
            model = load_packed(load, methods, rules, lambda _, layer: layer_objection(layer, config), logger)
        _key_compile_cache(vllm_config, model)
        return model

    with replaced(BaseModelLoader, "load_model", load_model):
        yield


def note(model: nn.Module, config: VllmConfig, report: Report) -> None:
    note_packing(model, (LinearMethod, HeadMethod), _rules(config), report)


@contextmanager
def _reloading_by_layer() -> Iterator[None]:
    """vLLM fixes a model's mode as it loads it. In the other one, a trainer may write straight to the addresses."""
    before = os.environ.get(_RELOAD_MODE)
    os.environ[_RELOAD_MODE] = "layerwise"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_RELOAD_MODE]
        else:
            os.environ[_RELOAD_MODE] = before


def _key_compile_cache(config: VllmConfig, model: nn.Module) -> None:
    """Which matrices pack depends on their values, which vLLM's key does not cover."""
    layouts = [(name, layer.packed_layout) for name, layer in model.named_modules() if is_packed(layer)]
    digest = hashlib.sha256(repr(layouts).encode()).hexdigest()
    extra = config.additional_config
    config.additional_config = extra | {"fastbackend_packed": [*extra.get("fastbackend_packed", []), digest]}
