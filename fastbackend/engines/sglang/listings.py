"""Passes the checks in which SGLang accepts a feature only from the attention backends that it lists by name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

from fastbackend.engines.hooks import replaced
from fastbackend.engines.sglang import NAME
from fastbackend.engines.sglang.versions import architecture, model_checks, resolved
from fastbackend.engines.support import mask_objection


@contextmanager
def listed(arguments: Any, capability: tuple[int, int]) -> Iterator[None]:
    """While the arguments are resolved. Inside the step that holds a check, our name reads as a listed one."""
    checks: list[tuple[Any, str, Callable[[], str]]] = []
    if arguments.speculative_algorithm:
        speculative = import_module("sglang.srt.arg_groups.speculative_hook")
        # What EAGLE needs is of the draft model's backend, which may be one of SGLang's.
        drafter = arguments.speculative_draft_attention_backend
        checks += [(speculative, "_handle_eagle_family", lambda: drafter if drafter not in (None, NAME) else "fa3")]
        checks += [(speculative, "_handle_ngram", lambda: "flashinfer")]
    models = _served_models(capability)
    checks += [(*model_checks(arguments), lambda: "fa3" if architecture(arguments) in models else NAME)]
    with ExitStack() as stack:
        for owner, step, alias in checks:
            if hasattr(owner, step):  # Otherwise SGLang's check stands.
                stack.enter_context(replaced(owner, step, _under_alias(getattr(owner, step), alias)))
        yield


def _served_models(capability: tuple[int, int]) -> list[str]:
    """Of those that have such a list."""
    llama_4 = [] if mask_objection(capability) else ["Llama4ForConditionalGeneration", "Llama4ForCausalLM"]
    return [*llama_4, "GptOssForCausalLM"]


def _under_alias(step: Callable[[Any], None], alias: Callable[[], str]) -> Callable[[Any], None]:
    @wraps(step)
    def run(arguments: Any) -> None:
        view = type(resolved(arguments))
        stock_read = vars(view)["__getattr__"]

        def read(settings: Any, name: str) -> Any:
            value = stock_read(settings, name)
            return alias() if name.endswith("attention_backend") and value == NAME else value

        with replaced(view, "__getattr__", read):
            step(arguments)

    return run
