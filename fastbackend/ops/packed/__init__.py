"""Weights that the GEMM decodes in registers. csrc/gemm/formats has the other half of each layout."""
