"""Hands a loaded model's layers to our kernels, part by part, and logs the start-up line.

Each part is imported where it is guarded, so that a release which lacks one of its names loses that part alone.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from fastbackend.engines import saving
from fastbackend.engines.hooks import guarded
from fastbackend.engines.parts import packs_weights
from fastbackend.engines.report import Report
from fastbackend.engines.sglang import arguments, experts, logger
from fastbackend.engines.sglang.refusals import is_encoder
from fastbackend.engines.sglang.versions import UNSERVED_LAYERS
from fastbackend.ops.chips import HOPPER

# SGLang can build several backends for one model.
_taken: WeakSet[Any] = WeakSet()


@contextmanager
def claiming_four_bit_layers(runner: Any, objection: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        with guarded("linear", Report()):  # The start-up line will name the stock method that runs them.
            from fastbackend.engines.sglang.four_bit import claiming

            stack.enter_context(claiming(runner, _capability(runner), objection))
        yield


@contextmanager
def packing_weights(runner: Any, linear_objection: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if packs_weights() and not linear_objection:
            with guarded("packing", Report()):  # The start-up line will have its own say.
                from fastbackend.engines.sglang.packing import packing

                stack.enter_context(packing(runner, _capability(runner)))
        yield


def claiming_experts(runner: Any, objections: dict[str, str | None]) -> AbstractContextManager[None]:
    return experts.claiming(runner, _capability(runner), objections)


def make_backend(runner: Any, objections: dict[str, str | None]) -> Any:
    """Our backend, or one of SGLang's if this release's runner is not as ours expects."""
    backend, report = None, Report()
    if not objections["attention"]:
        with guarded("attention", report):
            backend = _our_backend(runner)
    if backend is not None:
        with guarded("warm-up", report):
            from fastbackend.engines.sglang.warm_up import warm_up_allocator

            warm_up_allocator(runner.token_to_kv_pool_allocator, runner.req_to_token_pool.req_to_token)
    take_model(runner, backend, objections, report)
    # Both take any page size.
    return backend or ATTENTION_BACKENDS["fa3" if _capability(runner) == HOPPER else "triton"](runner)


def _our_backend(runner: Any) -> Any:
    from fastbackend.engines.sglang.backend import Backend
    from fastbackend.engines.sglang.encoder import EncoderBackend
    from fastbackend.engines.sglang.layers import attention_layers

    if runner.is_draft_worker:
        from fastbackend.engines.sglang.drafting import draft_backend

        return draft_backend(runner, _capability(runner))
    kind = EncoderBackend if is_encoder(runner, attention_layers(runner.model)) else Backend
    return kind(runner, _capability(runner))


def take_model(runner: Any, backend: Any, objections: dict[str, str | None], report: Report | None = None) -> None:
    """`backend` is ours, or None with the reason in `objections` or already in `report`."""
    if runner.model in _taken:
        return
    _taken.add(runner.model)
    modules, report = list(runner.model.modules()), report or Report()
    if backend is not None or objections["attention"]:
        with guarded("attention", report):
            from sglang.srt.layers.radix_attention import RadixAttention

            for _ in (module for module in modules if isinstance(module, RadixAttention)):
                report.decide("attention", objections["attention"])
    if any(base.__name__ == "VisionAttention" for kind in set(map(type, modules)) for base in kind.__mro__):
        with guarded("vision attention", report):
            from fastbackend.engines.sglang.towers import take_towers

            take_towers(modules, runner, _capability(runner), objections["attention"], report)
    with guarded("linear", report):
        from fastbackend.engines.sglang.linear import take_linear_layers

        take_linear_layers(modules, runner, _capability(runner), objections["linear"], report)
    experts.count(modules, runner, _capability(runner), objections["experts"], report)
    with guarded("fusion", report):
        if objections["fusion"]:
            report.decide("fusion", objections["fusion"])
        else:
            from fastbackend.engines.sglang.fusion import take_decoder_layers

            take_decoder_layers(modules, runner, backend, report)
    if not objections["linear"]:
        # Unless packing was asked for, a release that does not allow it is not worth a word.
        with guarded("packing", report if packs_weights() else Report()):
            from fastbackend.engines.sglang.packing import note

            note(runner, _capability(runner), report)
    saving.guard_state_dict(runner.model)  # Each of SGLang's ways to save begins with that.
    report.count_unserved(modules, UNSERVED_LAYERS)
    if _is_first_rank():
        logger.info("%s", report)


def _capability(runner: Any) -> tuple[int, int]:
    return arguments.capability(runner.device, runner.gpu_id) or (0, 0)


def _is_first_rank() -> bool:
    with suppress(ImportError, AttributeError):
        from sglang.srt.runtime_context import get_parallel

        return bool(get_parallel().tp_rank == 0)
    return True
