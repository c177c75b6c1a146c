"""sentryward on the compiled kernels: deadlocks, races, the lifetime of TMEM, and what the GEMM computes."""

import ctypes

import pytest

from . import launches, rewrite
from .sources import CSRC, HERE, compile_kernel, nvcc, planted
from .verifier import verify, verify_equal

PRODUCT = "x @ weight.T"
GATED = "(x @ weight[:128].T) / (1 + (-(x @ weight[:128].T)).exp()) * (x @ weight[128:].T)"


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    library = tmp_path_factory.mktemp("recorder") / "launches.so"
    flags = "-arch=compute_100a", "-code=compute_100a", "-shared", "-Xcompiler=-fPIC"
    visible_kernels = "-static-global-template-stub=false", "-device-entity-has-hidden-visibility=false"
    return ctypes.CDLL(nvcc(CSRC, HERE / "launches.cu", library, *flags, *visible_kernels))


def ptx_of(csrc, kernel, folder):
    return rewrite.respell(compile_kernel(csrc, kernel, folder / f"{kernel}.ptx").read_text())


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    return {kernel: ptx_of(CSRC, kernel, tmp_path_factory.mktemp(kernel)) for kernel in ("gemm", "attention")}


def check_gemm(folder, recorder, ptx, sms=2, granted=False, **shape):
    launch = launches.gemm(recorder, sms, **shape)
    if granted:
        ptx = rewrite.grant_cancellations(ptx, launch, resident=sms)
    return verify(folder, rewrite.without_arithmetic(ptx, launch["entry"]), launch)


def check_attention(folder, recorder, ptx, items=1, granted=True, **batch):
    launch, planned = launches.attention(recorder, **batch)
    assert planned == items
    if granted:
        ptx = rewrite.grant_cancellations(ptx, launch, resident=1)
    else:
        # sentryward cannot follow a CTA that commits without ever having issued an MMA.
        launch["launch"]["grid_dim"][0] = items
    ptx = rewrite.first_columns(rewrite.never_merge(rewrite.always_rescale(ptx)))
    return verify(folder, rewrite.without_arithmetic(ptx, launch["entry"]), launch)


def check_product(folder, recorder, ptx, sms=2, m=16, k=64, gated=False):
    launch = launches.gemm(recorder, sms, m, 256, k, gated=gated)
    formula, out = (GATED, [m, 128]) if gated else (PRODUCT, [m, 256])
    if gated:
        ptx = rewrite.constant_slope(ptx, launch)
    return verify_equal(folder, ptx, launch, formula, out, x=[m, k], weight=[256, k])


GEMMS = {
    "one pair takes 3 tiles, and 15 steps through 12 stages": dict(m=16, n=768, k=5 * 64, bias=True, granted=True),
    "two pairs whose requests are refused": dict(m=32, n=512, k=64, gated=True),
    "the widest tile, and 7 steps through 6 stages": dict(m=256, n=256, k=7 * 64),
    "unaligned rows": dict(m=5, n=256, k=64, padding=1),
}
BATCHES = {
    "two halves and 3 steps through 2 stages, then one half": dict(
        q_lens=[40, 1], kv_lens=[300, 100], size=128, items=2
    ),
    "6 items through 4 slots, with a window and pieces": dict(
        q_lens=[2, 1], kv_lens=[600, 20], size=64, page=16, window=550, sms=16, items=6
    ),
    "two CTAs whose requests are refused": dict(q_lens=[1, 9], kv_lens=[128, 9], size=64, items=2, granted=False),
}
PRODUCTS = {
    "two chunks of tokens": dict(m=64, k=128),
    "gated": dict(gated=True),
    "K split over two pairs": dict(sms=4, k=1024),
}


@pytest.mark.parametrize("case", GEMMS)
def test_gemm_is_race_free(tmp_path, recorder, ptx, case):
    result, evidence = check_gemm(tmp_path, recorder, ptx["gemm"], **GEMMS[case])
    assert (result, evidence["warnings"]) == ("race_free", []), evidence


@pytest.mark.parametrize("case", BATCHES)
def test_attention_is_race_free(tmp_path, recorder, ptx, case):
    result, evidence = check_attention(tmp_path, recorder, ptx["attention"], **BATCHES[case])
    assert (result, evidence["warnings"]) == ("race_free", []), evidence


@pytest.mark.parametrize("case", PRODUCTS)
def test_gemm_computes_the_product(tmp_path, recorder, ptx, case):
    result, evidence = check_product(tmp_path, recorder, ptx["gemm"], **PRODUCTS[case])
    assert result == "verified", evidence


THREE_TILES = check_gemm, dict(m=16, n=768, k=64, granted=True)
ONE_TILE = check_gemm, dict(m=16, n=256, k=64)
TWO_STEPS = check_attention, dict(q_lens=[4], kv_lens=[200], size=64)
GEMM, ATTENTION = "gemm/sm100/kernel.cuh", "attention/sm100/"
BUGS = {
    "staging is refilled while TMA reads it": (
        THREE_TILES, "gemm/epilogue/rows_by_tokens.cuh", "if (!whole) ptx::wait_for_tma_stores();", "",
        "potential_race",
    ),
    "a ticket is released by too few": (
        THREE_TILES, GEMM, "(kStoreWarps + 2) + 1)", "(kStoreWarps + 2))", "not_wellsynced",
    ),
    "the peer's bytes are not expected": (
        ONE_TILE, GEMM, "arrive_expecting(2 * kBytes)", "arrive_expecting(kBytes)", "not_wellsynced",
    ),
    "TMEM is freed while in use": (
        ONE_TILE, GEMM, "cluster_sync();\n  ptx::fence_after_wait();\n  if", "fence_after_wait();\n  if",
        "invalid_lifecycle",
    ),
    "an operand repeats its columns": (
        (check_product, {}), GEMM, "tokens.columns(i)", "tokens.columns(i & 2)", "equivalence_not_proven",
    ),
    "the first weights are signalled before they are stored": (
        TWO_STEPS, ATTENTION + "softmax.cuh", "ptx::wait_for_stores();",
        "if (done == S::kKeys) ptx::wait_for_stores();", "potential_race",
    ),
    "the rescale's stores are never waited for": (
        TWO_STEPS, ATTENTION + "output.cuh", "ptx::wait_for_stores();", "", "invalid_lifecycle",
    ),
    "V is cleaned before it lands": (
        TWO_STEPS, ATTENTION + "output.cuh", 'values_.wait_until_full("V");', "", "potential_race",
    ),
    "PV does not wait for the correction": (
        TWO_STEPS, ATTENTION + "kernel.cuh", "early_ready(half).init(8)", "early_ready(half).init(4)", "not_wellsynced",
    ),
}  # fmt: skip


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_found(tmp_path, recorder, bug):
    (check, case), file, good, bad, verdict = BUGS[bug]
    csrc = planted(CSRC, tmp_path / "csrc", (file, good, bad))
    result, evidence = check(tmp_path, recorder, ptx_of(csrc, file.split("/")[0], tmp_path), **case)
    assert result == verdict, evidence
