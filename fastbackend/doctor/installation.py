"""What is installed, and how it is set up. Nothing here imports an engine or launches a kernel."""

import os
import re
from collections.abc import Callable, Iterator
from importlib import metadata

import torch

from fastbackend import __version__
from fastbackend.bench.measure import one_line
from fastbackend.doctor.finding import Finding
from fastbackend.engines.parts import DISABLE, PACK, disabled_parts, packs_weights
from fastbackend.engines.support import (
    ENGINE_NAMES,
    EXPERIMENTAL_SM100,
    chip_objection,
    driver_cuda_version,
    driver_objection,
    experimental_sm100,
)
from fastbackend.ops.chips import max_head_size
from fastbackend.ops.library import entry_point, library_path
from fastbackend.ops.tuning import load_table, user_table_path

# Each engine's group of entry points, and the variable that narrows it to a list of plugins.
_PLUGINS = {"vllm": ("vllm.general_plugins", "VLLM_PLUGINS"), "sglang": ("sglang.srt.plugins", "SGLANG_PLUGINS")}
# The first and the last release that the tests cover.
_TESTED = {"vllm": ("0.26", "0.36"), "sglang": ("0.5.17", "1.0.1")}


def _check_tuning() -> None:
    """That the file is there. `tuning_tables` reads it."""
    if path := os.environ["FASTBACKEND_TUNING"]:
        os.stat(os.path.expanduser(path))


# Each reads its variable as serving does, and raises if the value is bad.
VARIABLES: dict[str, Callable[[], object]] = {
    DISABLE: disabled_parts,
    PACK: packs_weights,
    EXPERIMENTAL_SM100: experimental_sm100,
    "FASTBACKEND_TUNING": _check_tuning,
}


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def capability() -> tuple[int, int] | None:
    """Of the current GPU, if it is NVIDIA's."""
    return torch.cuda.get_device_capability() if torch.cuda.is_available() and not torch.version.hip else None


def library() -> Finding:
    try:
        entry_point("gemm")
    except (OSError, RuntimeError) as error:
        return Finding("ERROR", "fastbackend", f"cannot load {library_path()}: {one_line(error)}")
    return Finding("ok", "fastbackend", f"{__version__}, in {library_path().parent}, with torch {torch.__version__}")


def driver() -> Finding:
    if objection := driver_objection():
        return Finding("ERROR", "driver", objection)
    if (version := driver_cuda_version()) is None:
        return Finding("warning", "driver", "no NVIDIA driver is installed")
    return Finding("ok", "driver", f"runs CUDA up to {version[0]}.{version[1]}")


def gpu() -> Finding:
    if (chip := capability()) is None:
        return Finding("ERROR", "GPU", "torch finds no NVIDIA GPU, so no kernel can run or be tested")
    count = torch.cuda.device_count()
    name = torch.cuda.get_device_name() + (f" (the first of {count})" if count > 1 else "")
    try:
        objection = chip_objection(chip)
    except ValueError as error:
        objection = str(error)
    if objection is None:
        return Finding("ok", "GPU", f"{name}, compute capability {chip[0]}.{chip[1]}")
    return Finding("warning" if max_head_size(chip) else "ERROR", "GPU", f"{name} is left to stock code: {objection}")


def _plugin_problem(engine: str) -> str | None:
    group, variable = _PLUGINS[engine]
    if not metadata.entry_points(group=group, name="fastbackend"):
        return f"{group} has no entry point for fastbackend: install it in this environment with pip"
    listed = os.environ.get(variable, "fastbackend")
    if engine == "sglang":  # Unlike vLLM, it allows spaces, and takes an empty list for no list.
        listed = listed.replace(" ", "") or "fastbackend"
    if "fastbackend" not in listed.split(","):
        return f"{variable} does not list fastbackend"
    return None


def engines() -> Iterator[Finding]:
    versions = {engine: version for engine in ENGINE_NAMES if (version := installed_version(engine))}
    for engine, name in ENGINE_NAMES.items():
        if engine not in versions:
            yield Finding("ok" if versions else "warning", name, "not installed")
            continue
        if problem := _plugin_problem(engine):
            yield Finding("ERROR", name, f"{versions[engine]}, and the plugin is not registered. {problem}")
        else:
            yield Finding("ok", name, f"{versions[engine]}, and the plugin is registered")
        first, last = _TESTED[engine]
        if not _numbers(first) <= _numbers(versions[engine])[: len(_numbers(last))] <= _numbers(last):
            detail = f"fastbackend is tested with {first} to {last}. A part that cannot attach is left to stock code"
            yield Finding("warning", name, detail)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def tuning_tables() -> Iterator[Finding]:
    """The user's table for this GPU, or without one all that serving could read."""
    path = user_table_path(torch.cuda.get_device_name() if capability() else "any")
    paths = [path] if capability() or os.environ.get("FASTBACKEND_TUNING") else sorted(path.parent.glob("*.json"))
    for path in filter(os.path.isfile, paths):
        try:
            table = load_table(path)
        except OSError as error:
            yield Finding("ERROR", "tuning table", one_line(error))
        except ValueError as error:
            text = path.read_bytes().strip()
            cut = not text or (text.startswith(b"{") and text.count(b"{") > text.count(b"}"))
            detail = f"{path} is truncated: delete it, and run fastbackend tune again" if cut else one_line(error)
            yield Finding("ERROR", "tuning table", detail)
        else:
            if capability() and table.gpu != torch.cuda.get_device_name():
                yield Finding("warning", "tuning table", f"{path} is ignored, since it is for {table.gpu}")
            else:
                yield Finding("ok", "tuning table", f"{path}, with {len(table.entries)} shapes")


def variables() -> Iterator[Finding]:
    for name, value in sorted(os.environ.items()):
        if name == "VLLM_ATTENTION_BACKEND" and value.upper() != "FASTBACKEND":
            yield Finding("warning", name, f"{value!r} does not choose fastbackend, as FASTBACKEND would")
        # The end-to-end tests have settings of their own.
        if not name.upper().startswith("FASTBACKEND_") or name.startswith("FASTBACKEND_E2E_"):
            continue
        if name not in VARIABLES:
            yield Finding("ERROR", name, f"no such variable: fastbackend reads {', '.join(VARIABLES)}")
            continue
        try:
            VARIABLES[name]()
        except (ValueError, OSError) as error:
            yield Finding("ERROR", name, one_line(error))
        else:
            yield Finding("ok", name, value)
