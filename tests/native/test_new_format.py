"""A GEMM format is one file, even if its steps are longer and its weights come from registers. Needs no GPU."""

import re

from blackwell.sources import CSRC, HERE, nvcc
from test_binary import family, stack_sizes


def test_a_format_compiles_on_its_own_to_unserialized_mmas_from_registers(tmp_path):
    binary = nvcc(CSRC, HERE.parent / "register_format.cu", tmp_path / "format.cubin", "-O3", "-arch=sm_90a", "-cubin")
    kernels = family("sm_90a", "gemm_kernel", binary)
    assert len(kernels) == 2 and set(stack_sizes("sm_90a", binary).values()) == {0}
    for name, code in kernels:
        # Eight MMAs and one wait for each of bf16 and fp16.
        assert len(re.findall(r"HGMMA\S+ R\d+, R\d+, gdesc", code)) == 16, name
        assert code.count("WARPGROUP.DEPBAR") == 2, name
