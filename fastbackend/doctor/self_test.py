"""Compares each family of kernels with the reference, in a child process that may hang or crash.

`python -m fastbackend.doctor.self_test [FAMILY]...` runs them in one process with no time limit, for a
sanitizer or a debugger.
"""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch

from fastbackend.bench.measure import mismatch, one_line
from fastbackend.doctor.families import FAMILIES, HOPPER_ONLY, Family, Rig
from fastbackend.doctor.finding import Finding
from fastbackend.ops.chips import BLACKWELL, max_head_size

TIME_LIMIT = 4
# For what runs none of our kernels: imports, the CUDA context and the reference.
_PATIENCE = 120
_EXIT_SECONDS = 5


def select(names: Sequence[str]) -> dict[str, Family]:
    """These families, or all that an engine may run on this GPU."""
    if unknown := [name for name in names if name not in FAMILIES]:
        raise ValueError(f"no kernel family is called {', '.join(unknown)}: name any of {', '.join(FAMILIES)}")
    lacking = HOPPER_ONLY if torch.cuda.is_available() and torch.cuda.get_device_capability() == BLACKWELL else ()
    return {name: FAMILIES[name] for name in names or FAMILIES if names or name not in lacking}


def check(
    name: str, family: Family, device: str, largest_head: int, running: Callable[[str | None], None] = lambda _: None
) -> Finding:
    """Tells `running` which call is under way on the device, or None when none is."""
    results = 0
    for dtype in torch.bfloat16, torch.float16:
        running(None)
        references = [result.to(torch.float32, copy=True) for _, result in family(Rig("cpu", dtype, largest_head))]
        torch.empty(1, device=device)
        dtype_name = str(dtype).removeprefix("torch.")
        running(dtype_name)
        for (label, result), expected in zip(family(Rig(device, dtype, largest_head)), references, strict=True):
            running(f"{dtype_name}, {label}")
            got = result.cpu()
            running(None)
            if wrong := mismatch(got.float(), expected):
                return Finding("WRONG", name, f"{dtype_name}, {label}: {wrong}")
            results += 1
            running(dtype_name)
    running(None)
    return Finding("ok", name, f"{results} results match the reference")


def _child(families: Mapping[str, Family], device: str, largest_head: int, limit: float, parent: Connection) -> None:
    # The alarm's default action ends the process wherever it waits, and also when the parent is gone.
    def running(call: str | None) -> None:
        signal.setitimer(signal.ITIMER_REAL, limit if call else _PATIENCE)
        parent.send(call)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    torch.set_num_threads(min(4, torch.get_num_threads()))  # a container may see far more cores than it can use
    for name, family in families.items():
        try:
            parent.send(check(name, family, device, largest_head, running))
        except Exception as error:  # CUDA's errors arrive under several types
            parent.send(RuntimeError(one_line(error)))


def _until_a_failure(families: Mapping[str, Family], device: str, largest_head: int, limit: float) -> Iterator[Finding]:
    """A fault can ruin the CUDA context, so a child is not trusted after its first."""
    context = multiprocessing.get_context("forkserver")
    # The slow imports, made once for all children. ml_dtypes is tvm-ffi's, which itself probes CUDA and cannot fork.
    context.set_forkserver_preload(["torch", "ml_dtypes"])
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(families, device, largest_head, limit, theirs), daemon=True)
    with theirs:
        child.start()
    try:
        for name in families:
            yield (finding := _await_finding(name, child, ours, limit))
            if finding.failed:
                return
    finally:
        child.kill()
        child.join(_EXIT_SECONDS)
        ours.close()


def _await_finding(name: str, child: BaseProcess, messages: Connection, limit: float) -> Finding:
    call = None
    try:
        # The wait has its own end, because a process that is stuck in the driver may outlast any signal.
        while messages.poll(limit + _EXIT_SECONDS if call else _PATIENCE):
            match messages.recv():
                case Finding() as finding:
                    return finding
                case RuntimeError() as error:
                    return Finding("CRASH", name, f"{call or 'setting up'}: {error}")
                case message:
                    call = message
    except EOFError:
        child.join(_PATIENCE)
        if (status := child.exitcode) is not None and status != -signal.SIGALRM:
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Finding("CRASH", name, f"{call or 'setting up'}: {ending}")
    return Finding("HANG", name, f"{call or 'setting up'}: no result in {limit if call else _PATIENCE:g} s")


def self_test(
    families: Mapping[str, Family], device: str, largest_head: int, limit: float = TIME_LIMIT
) -> Iterator[Finding]:
    """One finding for each family. `limit` is the seconds that one call may take."""
    left = dict(families)
    while left:
        for finding in _until_a_failure(dict(left), device, largest_head, limit):
            del left[finding.subject]
            yield finding


def _main(names: Sequence[str]) -> int:
    families = select(names)
    largest_head = max_head_size(torch.cuda.get_device_capability())
    failed = False
    for name, family in families.items():
        finding = check(name, family, "cuda", largest_head)
        print(*finding, sep="  ", flush=True)
        failed |= finding.failed
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(_main(sys.argv[1:]))
