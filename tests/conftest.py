"""Skips tests marked `gpu` or `hopper` where there is no such GPU, and lets a test run on every device."""

import gc

import pytest
import torch

from fastbackend.ops.chips import BLACKWELL, HOPPER


def pytest_collection_finish():
    """An engine collects garbage twice as it loads a model. What its imports made need not be searched each time."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    if capability not in (HOPPER, BLACKWELL):
        pytest.skip("needs a Hopper or Blackwell GPU (compute capability 9.0 or 10.0)")
    if item.get_closest_marker("hopper") and capability != HOPPER:
        pytest.skip("FP8, batch invariance, GEMM configs and benchmarks are for Hopper (compute capability 9.0)")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
