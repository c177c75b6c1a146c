"""What both engine adapters take."""

import pytest

from fastbackend.engines.support import EXPERIMENTAL_SM100, chip_objection, head_size_objection


@pytest.mark.parametrize(("value", "taken"), [("", {(9, 0)}), ("0", {(9, 0)}), ("1", {(9, 0), (10, 0)})])
def test_blackwell_is_taken_only_on_request(monkeypatch, value, taken):
    monkeypatch.setenv(EXPERIMENTAL_SM100, value)
    chips = [None, (8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]
    assert {chip for chip in chips if chip_objection(chip) is None} == taken


@pytest.mark.parametrize("chip", [None, (9, 0), (10, 0)])
def test_a_mistyped_opt_in_is_refused_on_any_chip(monkeypatch, chip):
    monkeypatch.setenv(EXPERIMENTAL_SM100, "yes")
    with pytest.raises(ValueError, match="must be 0, 1 or empty, got 'yes'"):
        chip_objection(chip)


def test_head_size_limit_follows_the_chip():
    assert head_size_objection(256, (9, 0)) is None
    assert "up to 128" in head_size_objection(256, (10, 0))
    assert "multiple of 8" in head_size_objection(100, (9, 0))


@pytest.mark.parametrize(("version", "newest"), [(12080, "12.8"), (11040, "11.4"), (13000, None), (14010, None)])
def test_driver_must_run_the_cuda_that_the_library_links(monkeypatch, version, newest):
    monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, version))
    line = f"the driver runs CUDA up to {newest}, and the kernels need 13.0: install driver 580 or newer"
    assert chip_objection((9, 0)) == (newest and line)
