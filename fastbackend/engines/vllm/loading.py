"""Loads a worker's models with our attention backend, then hands their other layers to our kernels.

Each part's module is imported on its own, so that a release which lacks what one needs still gets the others.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from fastbackend import set_batch_invariant
from fastbackend.engines import saving
from fastbackend.engines.digest import source_digest
from fastbackend.engines.hooks import guarded, hook_objection, objection_of
from fastbackend.engines.parts import DISABLE, PARTS, disabled_parts, packs_weights
from fastbackend.engines.report import Report
from fastbackend.engines.support import chip_objection, dtype_objection, invariance_objection
from fastbackend.engines.vllm import give_up_slots, logger

_MODULES = {"attention": "selection", "linear": "linear", "fusion": "fusion", "experts": "experts"}
_SELECTOR = "vllm.v1.attention.selector:_cached_get_attn_backend"
# Never imported. With its module, scripts/check-release finds it.
_UNSERVED = {"recurrent mixer": "vllm.model_executor.layers.mamba.abstract:MambaBase"}
_TOWER = re.compile(r"vision|visual|image_encoder|\bvit\b")

Objections = dict[str, str | None]


def attach(worker: Any) -> None:
    """Called before the worker has a model runner, whose drafter may copy the configuration."""
    config = worker.vllm_config
    objections = _objections(config)
    set_batch_invariant(envs.VLLM_BATCH_INVARIANT)
    if isinstance(config.additional_config, dict):
        # vLLM hashes this into the key of its compile cache, which knows nothing of plugins.
        four_bit = objections["linear"] or objection_of(_four_bit_objection, config)
        key = f"{source_digest()} {objections} {four_bit}"
        config.additional_config = config.additional_config | {"fastbackend": key}
    worker.load_model = partial(_load_model, worker, objections, worker.load_model)


def _module_name(part: str) -> str:
    return f"{__package__}.{_MODULES[part]}"


def _load_model(
    worker: Any, objections: Objections, stock_load: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    config, report, parts = worker.vllm_config, Report(), {}
    with ExitStack() as building:
        if missing := hook_objection(_module_name("attention"), _SELECTOR):
            report.decide("attention", missing)
            give_up_slots(config)
        else:
            selection = import_module(_module_name("attention"))
            building.enter_context(selection.selecting_attention(config, objections["attention"], report))
        for name in "linear", "experts", "fusion":
            with guarded(name, report):
                parts[name] = import_module(_module_name(name))
                building.enter_context(parts[name].building(config, objections[name]))
        if not hook_objection(_module_name("linear")):
            with guarded("4-bit weights", report):
                from fastbackend.engines.vllm.four_bit import claiming

                building.enter_context(claiming(config, objections["linear"]))
        if packs_weights() and not objections["linear"]:
            with guarded("packing", Report()):  # What fails here fails again below, and is reported there.
                from fastbackend.engines.vllm.packing import packing

                building.enter_context(packing(config))
        stock_load(*args, **kwargs)

    # Nothing is traced before the first forward pass. A draft model may share layers with its target.
    models = [worker.get_model()]
    with guarded("drafter", report):
        models += [worker.get_draft_model()] if config.speculative_config else []
    everything = nn.ModuleList(model for model in models if isinstance(model, nn.Module))
    modules = list(everything.modules())
    with guarded("vision attention", report):
        from fastbackend.engines.vllm import towers

        towers.take(modules, config, objections["attention"], report)
    for name, part in parts.items():
        with guarded(name, report):
            part.take(modules, config, objections[name], report)
    if not objections["linear"]:
        # Unless packing was asked for, a release that does not allow it is not worth a word.
        with guarded("packing", report if packs_weights() else Report()):
            from fastbackend.engines.vllm.packing import note

            note(everything, config, report)
    if refuse := saving.refusal(models[0].modules()):
        worker.save_sharded_state = worker.save_tensorized_model = refuse
    report.count_unserved(modules, _unserved_classes(everything))
    if worker.rank == 0:
        logger.info("%s", report)


def _unserved_classes(model: nn.Module) -> dict[str, list[str]]:
    kinds = {kind: [path.partition(":")[2]] for kind, path in _UNSERVED.items()}
    # A tower that comes from Transformers, or calls torch's attention itself, has no layer of vLLM's.
    for path, module in model.named_modules():
        if _TOWER.search(path) and type(module).__name__.endswith("Attention"):
            bases = {base.__name__ for part in module.modules() for base in type(part).__mro__}
            if bases.isdisjoint({"AttentionLayerBase", "MMEncoderAttention"}):  # Those have been counted.
                kinds.setdefault("vision attention", []).append(type(module).__name__)
    return kinds


def _objections(config: VllmConfig) -> Objections:
    """For each part, why this engine cannot use it in any layer."""
    disabled = disabled_parts()
    if objection := _engine_objection(config):
        return dict.fromkeys(PARTS, objection)
    return {part: DISABLE if part in disabled else objection_of(_part_objection, part, config) for part in PARTS}


def _part_objection(part: str, config: VllmConfig) -> str | None:
    module = import_module(_module_name(part))
    return module.release_objection() if part == "attention" else module.objection(config)


def _four_bit_objection(config: VllmConfig) -> str | None:
    from fastbackend.engines.vllm.four_bit import engine_objection

    return engine_objection(config)


def capability() -> Any:
    # Some AMD chips also call themselves 9.0.
    found = None if current_platform.is_rocm() else current_platform.get_device_capability()
    return found and tuple(found)


def _engine_objection(config: VllmConfig) -> str | None:
    if not isinstance(config.additional_config, dict):
        return "additional_config is not a dict, so the compile cache could not tell our graphs from stock's"
    return (
        chip_objection(capability())
        or dtype_objection(config.model_config.dtype)
        or (invariance_objection(capability()) if envs.VLLM_BATCH_INVARIANT else None)
    )
