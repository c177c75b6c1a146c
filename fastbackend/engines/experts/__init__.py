"""Mixture-of-experts layers, as both engines run them. Imports no engine.

An adapter describes a layer as `Experts`, and its router as `Routing`. The engine still makes the parameters, loads its
shard of the checkpoint into them, runs shared experts as the MLPs that they are, and does all communication.
"""

from fastbackend.engines.experts import formats
from fastbackend.engines.experts.layer import Experts
from fastbackend.engines.experts.packing import Packer
from fastbackend.engines.experts.routing import Routing
from fastbackend.engines.experts.summary import ExpertsVerdict, count_experts

__all__ = ["Experts", "ExpertsVerdict", "Packer", "Routing", "count_experts", "formats"]
