"""Decides from an engine's arguments which parts it gets, before SGLang fills in its defaults."""

from collections.abc import Callable
from typing import Any

import torch

from fastbackend.engines.hooks import hook_objection
from fastbackend.engines.parts import DISABLE, PARTS, disabled_parts, packs_weights
from fastbackend.engines.sglang import NAME, OBJECTIONS
from fastbackend.engines.sglang.listings import listed
from fastbackend.engines.sglang.refusals import refuse, refuse_settings
from fastbackend.engines.sglang.speculation import may_branch
from fastbackend.engines.sglang.versions import ATTENTION_HOOKS, SETTINGS, SPECULATION_HOOKS, resolved
from fastbackend.engines.support import chip_objection

# The keys of the narrowest attention tile, which then come in one load. The radix cache reuses only whole pages.
PAGE_SIZE = 64
# SGLang holds four pages for each branch of each running request.
BRANCHING_PAGE_SIZE = 16

_BACKEND_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def chooses_us(arguments: Any) -> bool:
    return any(getattr(arguments, field, None) == NAME for field in _BACKEND_FIELDS)


def resolve(arguments: Any, stock_resolve: Callable[[Any], None]) -> None:
    if {getattr(arguments, phase, None) or arguments.attention_backend for phase in _BACKEND_FIELDS[1:]} != {NAME}:
        raise ValueError(
            "fastbackend cannot share a model with another attention backend: "
            "pass --attention-backend fastbackend without --prefill-attention-backend and --decode-attention-backend"
        )
    objections = _objections(arguments)
    setattr(arguments, OBJECTIONS, objections)
    if objections["attention"]:
        for field in _BACKEND_FIELDS:
            if hasattr(arguments, field):
                setattr(arguments, field, None)  # SGLang then picks the backend and page size as it would have.
        stock_resolve(arguments)
    else:
        if arguments.page_size is None:
            arguments.page_size = BRANCHING_PAGE_SIZE if may_branch(arguments) else PAGE_SIZE
        try:
            with listed(arguments, _capability_of(arguments) or (0, 0)):
                stock_resolve(arguments)
        except AssertionError as error:
            if NAME in str(error):
                refuse(f"this model, for which SGLang accepts only its own backends ({error})")
            raise
        refuse_settings(resolved(arguments))


def _objections(arguments: Any) -> dict[str, str | None]:
    disabled = disabled_parts()
    packs_weights()  # A typing error is reported here, before the schedulers start.
    # A setting that has another name now could be on without our knowing.
    if missing := [field for field in SETTINGS if not hasattr(arguments, field)]:
        return dict.fromkeys(PARTS, f"fastbackend cannot attach to this release: it has no argument {missing[0]}")
    if objection := chip_objection(_capability_of(arguments)):
        return dict.fromkeys(PARTS, objection)
    if arguments.enable_deterministic_inference or arguments.rl_on_policy_target:
        return dict.fromkeys(PARTS, "deterministic inference")
    # Our kernels start on their weights before the previous kernel ends.
    offloaded = "weights are offloaded" if arguments.cpu_offload_gb > 0 or arguments.offload_group_size > 0 else None
    drafts = SPECULATION_HOOKS if arguments.speculative_algorithm else ()
    attention = DISABLE if "attention" in disabled else hook_objection(*ATTENTION_HOOKS, *drafts)
    # Once SGLang has filled in its defaults, a backend that was asked for looks like one that it picked.
    backend = getattr(arguments, "moe_runner_backend", "auto")
    asked = None if backend == "auto" else f"--moe-runner-backend {backend} was asked for"
    objections = {"attention": attention, "linear": offloaded, "fusion": offloaded, "experts": offloaded or asked}
    return objections | dict.fromkeys(disabled, DISABLE)


def _capability_of(arguments: Any) -> tuple[int, int] | None:
    return capability(arguments.device or "cuda", arguments.base_gpu_id)


def capability(device: str, index: int) -> tuple[int, int] | None:
    # Some AMD chips also call themselves 9.0.
    if torch.version.hip or not device.startswith("cuda") or not torch.cuda.is_available():
        return None
    return torch.cuda.get_device_capability(index)
