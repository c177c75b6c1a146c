"""Which layers of a model the plugins take."""

import json
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from fastbackend.bench.experts_shapes import experts_shape
from fastbackend.bench.layout import read_config
from fastbackend.bench.measure import one_line
from fastbackend.bench.models import Model
from fastbackend.bench.shapes import layer_shapes
from fastbackend.compare.engine import OURS, variant_environment
from fastbackend.compare.process import Child, ChildError
from fastbackend.doctor.finding import Finding
from fastbackend.doctor.installation import capability
from fastbackend.engines.experts import Experts, formats
from fastbackend.engines.support import (
    experts_objection,
    head_size_objection,
    linear_objection,
    norm_objection,
    rope_objection,
)
from fastbackend.ops.chips import HOPPER

_START_UP_LINE = re.compile(
    r"fastbackend took: (.*)\. Left to stock: (.*?)\.(?: (Weights: .*|FASTBACKEND_PACK=1 .*)\.)?\n"
)
_TIMEOUT = 300


def _dry_run(model: Model, settings: Mapping[str, Any], flags: Sequence[str]) -> str:
    """vLLM's log, up to the start-up line. After a failure, it stays on disk."""
    folder = Path(mkdtemp(prefix="fastbackend-doctor-"))
    log = folder / "vllm.log"
    # A multimodal model needs its tokenizer, and a shape has none.
    has_tokenizer = not model.folder or any(model.folder.glob("tokenizer*"))
    settings = {"model": model.location} | ({} if has_tokenizer else {"skip_tokenizer_init": True}) | dict(settings)
    command = [sys.executable, "-m", f"{__package__}.vllm_dry_run", str(folder / "store"), json.dumps(settings), *flags]

    def ended() -> bool:
        return bool(_START_UP_LINE.search(log.read_text(errors="replace")))

    with closing(Child(command, variant_environment(OURS), log)) as child:
        child.wait_until(ended, time.monotonic() + _TIMEOUT, f"building {model.name}")
    text = log.read_text(errors="replace")
    shutil.rmtree(folder)
    return text


def layers_in_vllm(model: Model, settings: Mapping[str, Any], flags: Sequence[str]) -> Iterator[Finding]:
    """`settings` are arguments of `vllm.LLM`, and `flags` those of its command line."""
    try:
        log = _dry_run(model, settings, flags)
    except ChildError as error:
        yield Finding("ERROR", "unknown", f"vLLM {error}")
        return
    taken, left, weights = _START_UP_LINE.findall(log)[0]
    yield Finding("ERROR" if taken == "nothing" else "ok", "taken", taken)
    yield Finding("ok" if left == "nothing" else "warning", "left to stock", left)
    if weights:
        yield Finding("ok", "weights", weights.removeprefix("Weights: "))
    if "fastbackend did not build the drafter" in log:
        yield Finding("warning", "not checked", "the drafter, whose layers the engine's start-up line also counts")


def _config_file(model: Model) -> Path:
    if model.folder:
        return model.folder / "config.json"
    from huggingface_hub import hf_hub_download  # Either engine brings it.

    return Path(hf_hub_download(model.name, "config.json"))


def layers_by_size(model: Model) -> Iterator[Finding]:
    """The limits that both plugins put on the sizes of a 16-bit, Llama-style model. This needs no engine."""
    try:
        config = _config_file(model)
        widths, shapes = read_config(config), layer_shapes(str(config))
    except (ImportError, OSError, ValueError) as error:
        yield Finding("ERROR", "unknown", one_line(error))
        return
    if widths.head_size is None:
        yield Finding("warning", "left to stock", "attention (no layer has plain heads of keys and values)")
        return
    objections = {"attention": head_size_objection(widths.head_size, capability() or HOPPER)}
    objections |= {name: linear_objection(shape.k, torch.bfloat16) for name, shape in shapes.items() if not shape.gated}
    objections["add+RMSNorm"] = norm_objection(widths.hidden)
    objections["RoPE+KV write"] = objections["attention"] or rope_objection(widths.head_size, widths.head_size)
    if mixture := experts_shape(str(config)):
        layer = Experts(formats.PLAIN, mixture.experts, mixture.hidden, mixture.inner, mixture.k, torch.bfloat16)
        objections["experts"] = experts_objection(capability() or HOPPER) or layer.size_objection()
    yield Finding("ok", "sizes fit", ", ".join(kind for kind, why in objections.items() if not why) or "nothing")
    yield from (Finding("warning", "left to stock", f"{kind} ({why})") for kind, why in objections.items() if why)
    yield Finding("warning", "not checked", "the dtype, quantization and architecture: see the engine's start-up line")
