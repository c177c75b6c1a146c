"""What the compiler made of the kernels, read from the installed library. Needs no GPU."""

import os
import re
import subprocess
from functools import cache
from importlib.metadata import distribution

import pytest

from fastbackend.ops.library import entry_point, library_path

EVERYWHERE = {
    "plan_prefixes_kernel": 1,
    "plan_entries_kernel": 1,
    "plan_items_kernel": 1,
    "write_kv_kernel": 2 * 2,
    "quantize_kernel": 2 * 4,
    "route_kernel": 4,
    "rms_norm_kernel": 2 * 10 * 2,
}
FAMILIES = {
    "sm_90a": {
        "gemm_kernel": sum(entry_point("gemm_format_sizes")()),
        "grouped_kernel": entry_point("experts_kernel_count")(),
        "sort_kernel": 1,
        "attention_kernel": 2 * (2 * 2 * 5 + 1),  # types, caches, masks and tiles, and one tile for heads of 96
        **EVERYWHERE,
    },
    "sm_100a": {"gemm_kernel": 2 * 6, "attention_kernel": 2 * 2, **EVERYWHERE},
}
each_chip = pytest.mark.parametrize("chip", FAMILIES)


@cache
def cuobjdump(option, chip, binary):
    tools = distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    environment = {**os.environ, "NVDISASM_PATH": str(tools)}
    return subprocess.check_output([tools / "cuobjdump", option, "-arch", chip, binary], env=environment, text=True)


def family(chip, name="", binary=None):
    """The mangled name and machine code of each kernel with `name` in it."""
    kernels = [
        part.split("\n", 1) for part in cuobjdump("-sass", chip, binary or library_path()).split("Function : ")[1:]
    ]
    return [(mangled, code) for mangled, code in kernels if name in mangled]


def stack_sizes(chip, binary=None):
    usage = cuobjdump("-res-usage", chip, binary or library_path())
    return {name: int(size) for name, size in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)}


@each_chip
def test_holds_every_kernel_and_no_other(chip):
    assert {name: len(family(chip, name)) for name in FAMILIES[chip]} == FAMILIES[chip]
    assert len(family(chip)) == sum(FAMILIES[chip].values())


@each_chip
def test_no_kernel_spills_registers(chip):
    assert len(stack_sizes(chip)) == sum(FAMILIES[chip].values())
    spilling = {name: size for name, size in stack_sizes(chip).items() if size}
    # Attention's loading warps have few registers. Those that widen an e4m3 cache gain more from a load in flight
    # than they lose by parking counters, and the scheduler parks a word of a listed item.
    for name, code in family(chip, "attention_kernel"):
        if "e4m3" in name and "Li256E" in name:  # its math warps park a few addresses and scales too
            assert spilling.pop(name, 0) <= 48, name
        elif "e4m3" in name or "ListedMask" in name:
            assert spilling.pop(name, 0) <= 24 and "STL" not in code.partition("USETMAXREG.DEALLOC")[0], name
    assert spilling == {}


@each_chip
def test_every_kernel_waits_for_the_one_before(chip):
    assert [name for name, code in family(chip) if "ACQBULK" not in code] == []


@pytest.mark.parametrize("name", ["gemm_kernel", "grouped_kernel", "attention_kernel"])
def test_tma_feeds_unserialized_warpgroup_mmas(name):
    for mangled, code in family("sm_90a", name):
        assert "UTMALDG" in code and "GMMA" in code, mangled
        # When ptxas cannot prove that MMAs may overlap, it waits after each, and says so only in a note.
        # The formats that decode their weights wait after every two on purpose, and once more after a tile.
        most = 0.75 if re.search("Lossless|Int4|Fp4", mangled) else 0.5
        assert code.count("WARPGROUP.DEPBAR") <= most * code.count("GMMA."), mangled


def test_gemms_multicast_and_store_through_tma():
    for mangled, code in family("sm_90a", "gemm_kernel"):
        assert "MULTICAST" in code and "UTMASTG" in code, mangled


def test_attention_moves_registers_to_its_math_warps():
    for mangled, code in family("sm_90a", "attention_kernel"):
        assert code.count("USETMAXREG") == 2, mangled
