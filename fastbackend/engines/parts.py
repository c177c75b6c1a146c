"""The parts of a model that fastbackend can take over, and the settings that turn them off or pack weights."""

import os

from fastbackend.ops.switches import is_on

PARTS = ("attention", "linear", "fusion", "experts")
DISABLE = "FASTBACKEND_DISABLE"
PACK = "FASTBACKEND_PACK"


def disabled_parts() -> list[str]:
    """The parts named in FASTBACKEND_DISABLE, in the order of `PARTS`."""
    named = {name.strip().lower() for name in os.environ.get(DISABLE, "").split(",")} - {""}
    if unknown := sorted(named.difference(PARTS)):
        raise ValueError(f"{DISABLE} has no part {', '.join(unknown)}: list any of {', '.join(PARTS)}, with commas")
    return [part for part in PARTS if part in named]


def packs_weights() -> bool:
    return is_on(PACK)
