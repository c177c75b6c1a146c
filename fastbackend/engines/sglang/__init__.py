"""The SGLang plugin. Every SGLang process calls `register`; the rest is imported only by an engine that chose us."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from fastbackend.engines.hooks import hook_objection
from fastbackend.engines.parts import PARTS

NAME = "fastbackend"
# Set on the arguments of an engine that chose us, which carry it to the schedulers: for each part, its objection.
OBJECTIONS = "_fastbackend_objections"

# Called for each model, with any attention backend, after the weights and pools exist and before graphs are captured.
_MODEL_HOOK = "sglang.srt.layers.attention.attention_registry:attn_backend_wrapper"
_LOAD_HOOK = "sglang.srt.model_executor.model_runner:ModelRunner.load_model"
_SCHEDULER = "sglang.srt.managers.scheduler"

logger = logging.getLogger("fastbackend")


def register() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_attention_backend_choices

    register_attention_backend(NAME)(_make_backend)
    add_attention_backend_choices([NAME])
    hooks: list[tuple[str, Callable[..., Any], Any]] = [
        (_arguments_hook(), _resolve_arguments, HookType.AROUND),
        (_MODEL_HOOK, _take_model, HookType.AFTER),
    ]
    if _SCHEDULER in sys.modules:  # Finding this target imports most of SGLang, as a process that loads models has.
        hooks.append((_LOAD_HOOK, _load_model, HookType.AROUND))
    for target, hook, kind in hooks:
        if not hook_objection(target):  # SGLang would log a traceback, also in an engine that did not choose us.
            HookRegistry.register(target.replace(":", "."), hook, kind)


def _arguments_hook() -> str:
    """The method that fills in defaults. Until it runs, the arguments are what the user gave and can be changed."""
    from sglang.srt.server_args import ServerArgs

    method = "resolve_once" if hasattr(ServerArgs, "resolve_once") else "__post_init__"
    return f"{ServerArgs.__module__}:ServerArgs.{method}"


def _resolve_arguments(stock_resolve: Callable[[Any], None], arguments: Any) -> None:
    from fastbackend.engines.sglang.arguments import chooses_us, resolve

    if hasattr(arguments, OBJECTIONS) or not chooses_us(arguments):
        return stock_resolve(arguments)
    return resolve(arguments, stock_resolve)


def _make_backend(runner: Any) -> Any:
    from fastbackend.engines.sglang.loading import make_backend

    objections = getattr(runner.server_args, OBJECTIONS, None)
    if objections is None:
        if not (objection := hook_objection(_arguments_hook())):
            raise ValueError(
                "these ServerArgs were resolved without fastbackend's plugin: name it with --attention-backend, "
                "and call sglang.srt.plugins.load_plugins() before making them"
            )
        objections = dict.fromkeys(PARTS, objection)
    return make_backend(runner, objections)


def _load_model(stock_load: Callable[[Any], None], runner: Any) -> None:
    if (objections := getattr(runner.server_args, OBJECTIONS, None)) is None:
        return stock_load(runner)
    from fastbackend.engines.sglang.loading import claiming_experts, claiming_four_bit_layers, packing_weights

    with (
        claiming_four_bit_layers(runner, objections["linear"]),
        packing_weights(runner, objections["linear"]),
        claiming_experts(runner, objections),
    ):
        return stock_load(runner)


def _take_model(backend: Any, runner: Any, *others: Any, **options: Any) -> None:
    if (objections := getattr(runner.server_args, OBJECTIONS, None)) is not None:
        from fastbackend.engines.sglang.loading import take_model

        # A model that got our backend has been taken by now.
        reason = objections["attention"] or f"SGLang chose {type(backend).__name__}"
        take_model(runner, None, objections | {"attention": reason})
