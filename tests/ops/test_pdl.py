"""No op touches its tensors before the kernel ahead of it has finished, although it may be launched earlier."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from fastbackend import PackedWeight
from fastbackend.ops.gemm_config import NOTHING, GemmConfig
from fastbackend.ops.linear import run_gemm

from . import calls
from .compare import Failures
from .graphs import assert_every_run_gives
from .narrow import ONE_OF_EACH

pytestmark = pytest.mark.gpu

BLOCKS = 8  # Few, to leave most SMs to the kernel under test.


@triton.jit(do_not_specialize=["words"])
def late_copy(target, source, words):
    """Lets the next kernel start at once, and copies 100 us later."""
    gdc_launch_dependents()
    deadline = globaltimer() + 100_000
    now = globaltimer()
    while now < deadline:
        now = globaltimer()
    for first in range(tl.program_id(0) * 2048, words, tl.num_programs(0) * 2048):
        index = first + tl.arange(0, 2048)
        tl.store(target + index, tl.load(source + index, index < words), index < words)


def race(call, target, runs=20):
    """`target` holds zeros until the kernel ahead restores it: an early read sees them, an early write is lost."""
    words = target.view(-1).view(torch.int32)
    expected = call.reset_and_run()
    call.reset()
    contents = words.clone()

    def run():
        call.reset()
        words.zero_()
        late_copy[(BLOCKS,)](words, contents, len(words))
        return call.run()

    assert_every_run_gives(expected, run, runs)


# `attention` runs PyTorch kernels first, which end the race before ours start.
@pytest.mark.parametrize("name", calls.named(name for name in calls.GPU_CALLS if name != "attention"))
def test_every_tensor_is_waited_for(name):
    call = calls.GPU_CALLS[name]("cuda")
    targets = dict(call.tensors)
    if plan := call.arguments.get("plan"):
        targets["plan.work"] = plan.work
    if isinstance(weight := call.arguments.get("weight"), PackedWeight):
        targets |= {"weight.data": weight.data, "weight.extra": weight.extra}
    failures = Failures()
    for argument, target in targets.items():
        failures.run(f"late {argument}", race, call, target)
    failures.assert_none()


@pytest.mark.parametrize("argument", ["x", "bias", "out"])
def test_constant_weight_waits_for_the_rest(argument):
    call = calls.linear("cuda")
    call.arguments["constant_weight"] = True
    race(call, call.tensors[argument], runs=1000 if argument == "x" else 20)


@pytest.mark.hopper
@pytest.mark.parametrize("argument", ["x", "ids", "weights", "out"])
def test_constant_experts_wait_for_the_rest(argument):
    call = calls.CALLS["experts"]("cuda")
    call.arguments["constant_weight"] = True
    race(call, call.tensors[argument])


@pytest.mark.hopper
def test_a_second_launch_for_the_last_wave_waits_through_the_first():
    call = calls.linear("cuda", m=256, n=9600)  # 150 tiles
    config = GemmConfig(128, 128, 1, NOTHING, 6, tail=64)
    call.op = partial(run_gemm, gate=0, constant_weight=True, config=config)
    for argument in "x", "bias", "out":
        race(call, call.tensors[argument], runs=100)


@pytest.mark.hopper
def test_small_tiles_without_clusters_start_on_an_idle_chip():
    """So not even a constant weight is read early."""
    call = calls.linear("cuda", m=256, n=1024, k=4096)
    call.op = partial(run_gemm, gate=0, constant_weight=True, config=GemmConfig(64, 64, 1, NOTHING, 6))
    race(call, call.tensors["weight"])


def test_constant_weight_is_read_early():
    """Breaking the promise must show, or the kernels do not overlap and the tests above prove nothing."""
    call = calls.linear("cuda")
    call.op = partial(call.op, constant_weight=True)
    with pytest.raises(AssertionError, match="runs differ"):
        race(call, call.tensors["weight"])


@pytest.mark.hopper
@pytest.mark.parametrize("form", ONE_OF_EACH, ids=str)
def test_a_constant_packed_weight_is_read_early_and_nothing_else_is(form):
    call = calls.packed_linear(form, "cuda", n=2048, k=4096)
    call.arguments["constant_weight"] = True
    for argument in "x", "bias", "out":
        race(call, call.tensors[argument])
    with pytest.raises(AssertionError, match="runs differ"):
        race(call, call.arguments["weight"].data)
