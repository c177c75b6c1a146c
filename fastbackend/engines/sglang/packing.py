"""Has SGLang's loaders leave packed weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_loader.loader import DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader
from torch import nn

from fastbackend.engines.hooks import replaced
from fastbackend.engines.packing import Rules, load_packed, note_packing
from fastbackend.engines.report import Report
from fastbackend.engines.sglang import logger
from fastbackend.engines.sglang.linear import HeadMethod, LinearMethod, plain_objection
from fastbackend.engines.sglang.versions import READ_DIRECTLY, packing_setting_objection, resolved
from fastbackend.engines.support import packing_objection

# Only these very classes, which hand every tensor to the model's `load_weights` or fill it with torch.
_LOADERS = DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader


def _rules(runner: Any, capability: tuple[int, int]) -> Rules:
    settings = resolved(runner.server_args)
    objection = packing_objection(capability) or packing_setting_objection(settings)
    lora = getattr(settings, "enable_lora", False) or getattr(settings, "lora_paths", None)
    sharded = ColumnParallelLinear, RowParallelLinear
    head = "LoRA reads the head directly" if lora else None
    return Rules(objection, head, sharded, VocabParallelEmbedding, ParallelLMHead, READ_DIRECTLY)


@contextmanager
def packing(runner: Any, capability: tuple[int, int]) -> Iterator[None]:
    """Pack each model that is loaded inside this context, in the memory pool of its weights."""
    rules = _rules(runner, capability)

    def loading(kind: type[Any]) -> Callable[..., nn.Module]:
        stock_load = kind.load_model

        @wraps(stock_load)
        def load_model(loader: Any, **options: Any) -> nn.Module:
            load: Callable[[], nn.Module] = partial(stock_load, loader, **options)
            if type(loader) is not kind or rules.engine_objection:
                return load()
            methods = UnquantizedLinearMethod, UnquantizedEmbeddingMethod
            return load_packed(load, methods, rules, partial(plain_objection, runner), logger)

        return load_model

    with ExitStack() as stack:
        for kind in _LOADERS:
            stack.enter_context(replaced(kind, "load_model", loading(kind)))
        yield


def note(runner: Any, capability: tuple[int, int], report: Report) -> None:
    note_packing(runner.model, (LinearMethod, HeadMethod), _rules(runner, capability), report)
