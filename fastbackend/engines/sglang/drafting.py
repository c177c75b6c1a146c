"""Has SGLang's drafter use our backend. It picks from a closed table of names, and has no registry to add to."""

from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from sglang.srt.speculative import eagle_worker_common, eagle_worker_v2
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from fastbackend.engines.hooks import replaced
from fastbackend.engines.sglang import NAME
from fastbackend.engines.sglang.backend import Backend
from fastbackend.engines.sglang.draft_steps import DraftSteps

_forking_pools: WeakSet[Any] = WeakSet()


def draft_backend(runner: Any, capability: tuple[int, int]) -> Backend:
    _attach_to_drafter()
    try:
        return Backend(runner, capability)
    except ValueError as refusal:
        remedy = "--speculative-draft-attention-backend gives it one of SGLang's backends"
        raise ValueError(f"{refusal}. This is the draft model: {remedy}") from None


@cache
def _attach_to_drafter() -> None:
    """For the rest of this process, which has one engine. A drafter with another backend goes on as before."""
    for owner, name, hook in (
        (DraftBackendFactory, "create_decode_backend", _decode_backend),
        (DraftBackendFactory, "create_draft_extend_backend", _extend_backend),
        (eagle_worker_v2.EagleDraftWorker, "_capture_cuda_graphs", _capture_graphs),
        (eagle_worker_common, "duplicate_prefix_tail_to_draft_branches", _copy_last_pages),
    ):
        setattr(owner, name, _around(getattr(owner, name), hook))


def _around(stock: Any, hook: Any) -> Any:
    return wraps(stock)(lambda *arguments, **options: hook(stock, *arguments, **options))


def _decode_backend(stock_create: Any, factory: Any) -> Any:
    backend = factory.draft_model_runner.attn_backend
    if not isinstance(backend, Backend) or not backend.speculation or backend.speculation.steps <= 1:
        return stock_create(factory)
    steps = DraftSteps(backend, backend.speculation)
    steps.prefill_attention_backend_str = steps.decode_attention_backend_str = NAME
    _forking_pools.add(backend.token_to_kv_pool)
    return steps


def _extend_backend(stock_create: Any, factory: Any) -> Any:
    backend = factory.draft_model_runner.attn_backend
    return backend if isinstance(backend, Backend) else stock_create(factory)


def _capture_graphs(stock_capture: Any, worker: Any) -> Any:
    """SGLang captures the draft model's extend only for the classes that it lists, of which Triton's is one."""
    if not isinstance(worker.draft_extend_attn_backend, Backend):
        return stock_capture(worker)
    with replaced(eagle_worker_v2, "TritonAttnBackend", Backend):
        return stock_capture(worker)


def _copy_last_pages(stock_copy: Any, pool: Any, *arguments: Any, **options: Any) -> None:
    """SGLang's copy makes the host wait for the GPU in every step. `DraftSteps` has its own, inside the graph."""
    if pool not in _forking_pools:
        stock_copy(pool, *arguments, **options)
