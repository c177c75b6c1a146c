"""Tells from a kernel's name whose it is."""

import re

_FLASH_ATTENTION = re.compile(r"flash::|FlashAttn")
_CUBLAS = re.compile(r"nvjet|cublas|xmma|cutlass|gemm(?!a)|gemv|splitKreduce", re.IGNORECASE)
# Inductor names these after the ops around them, which can include a GEMM that they do not compute. FlashInfer's
# norms can be written in CUTLASS's Python.
_ELEMENTWISE_OR_REDUCTION = re.compile(r"triton_(poi|red|per)_|.*flashinfer.*norm")


def _foreign(kernels, pattern):
    names = {kernel.name for kernel in kernels if not kernel.is_ours}
    return {name for name in names if pattern.search(name) and not _ELEMENTWISE_OR_REDUCTION.match(name)}


def flash_attention(kernels):
    return _foreign(kernels, _FLASH_ATTENTION)


def cublas(kernels):
    return _foreign(kernels, _CUBLAS) - flash_attention(kernels)  # both have CUTLASS in their names


def ours(kernels, name):
    return [kernel for kernel in kernels if kernel.is_ours and name in kernel.name]


def assert_runs_on_our_kernels(kernels):
    assert ours(kernels, "attention_kernel") and ours(kernels, "gemm_kernel"), {kernel.name for kernel in kernels}
    assert not flash_attention(kernels)
    assert not cublas(kernels)
