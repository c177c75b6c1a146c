"""Keeps a model's bf16 weights packed, for `FASTBACKEND_PACK=1`. Imports no engine.

From the moment that a layer makes its weight, the parameter is a stand-in for values that a `Matrix` keeps. The
engine's loaders write into it as ever, at the start and in a reload, and the model is never dense as a whole.
"""

from fastbackend.engines.packing.loading import load_packed
from fastbackend.engines.packing.rules import Rules
from fastbackend.engines.packing.summary import note_packing

__all__ = ["Rules", "load_packed", "note_packing"]
