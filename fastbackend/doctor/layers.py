"""Which layers of a model the plugins take."""

import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

import torch

from fastbackend.bench.layout import read_config
from fastbackend.bench.measure import one_line
from fastbackend.bench.models import Model
from fastbackend.bench.shapes import layer_shapes
from fastbackend.compare.engine import OURS, variant_environment
from fastbackend.compare.process import Child, ChildError
from fastbackend.doctor.finding import Finding
from fastbackend.doctor.installation import capability
from fastbackend.engines.support import head_size_objection, linear_objection, norm_objection, rope_objection
from fastbackend.ops.chips import HOPPER

_START_UP_LINE = re.compile(r"fastbackend took: (.*)\. Left to stock: (.*)\.\n")
_TIMEOUT = 300


def _dry_run(model: Model) -> tuple[str, str]:
    """What is taken and what is left. After a failure, the log stays on disk."""
    folder = Path(mkdtemp(prefix="fastbackend-doctor-"))
    log = folder / "vllm.log"
    command = [sys.executable, "-m", f"{__package__}.vllm_dry_run", model.location, str(folder / "store")]

    def lines() -> list[tuple[str, str]]:
        return _START_UP_LINE.findall(log.read_text(errors="replace"))

    with closing(Child(command, variant_environment(OURS), log)) as child:
        child.wait_until(lambda: bool(lines()), time.monotonic() + _TIMEOUT, f"building {model.name}")
    line = lines()[0]
    shutil.rmtree(folder)
    return line


def layers_in_vllm(model: Model) -> Iterator[Finding]:
    try:
        taken, left = _dry_run(model)
    except ChildError as error:
        hint = "" if capability() else ". vLLM builds some models, such as quantized ones, only beside a GPU"
        yield Finding("ERROR", "unknown", f"vLLM {error}{hint}")
        return
    yield Finding("ERROR" if taken == "nothing" else "ok", "taken", taken)
    yield Finding("ok" if left == "nothing" else "warning", "left to stock", left)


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
    yield Finding("ok", "sizes fit", ", ".join(kind for kind, why in objections.items() if not why) or "nothing")
    yield from (Finding("warning", "left to stock", f"{kind} ({why})") for kind, why in objections.items() if why)
    yield Finding("warning", "not checked", "the dtype, quantization and architecture: see the engine's start-up line")
