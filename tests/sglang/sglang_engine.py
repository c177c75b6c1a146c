"""A real SGLang `Engine` on the CPU, in a process of its own, and its distance from Transformers."""

import multiprocessing
import os
import signal
import sys
from contextlib import closing, contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest.mock import patch

import pytest
import torch

from fastbackend.compare.engine import Engine
from fastbackend.compare.process import ChildError

CHUNK = 128
NO_GRAPHS = dict(cuda_graph_backend_prefill="disabled", cuda_graph_backend_decode="disabled")
TIMEOUT = 900
ARGUMENTS = {
    "attention_backend": "fastbackend",
    "device": "cpu",
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "max_total_tokens": 4096,
    "mem_fraction_static": 0.9,
    "max_running_requests": 8,
    "chunked_prefill_size": CHUNK,
    "cuda_graph_backend_prefill": "breakable",
    "cuda_graph_bs_prefill": [32, 96],
    "cuda_graph_bs_decode": [1, 4],
}


class Forked:
    """`Engine`'s calls, to a child of the fork server."""

    def __init__(self, arguments, variables, log):
        context = multiprocessing.get_context("forkserver")
        self._connection, theirs = context.Pipe()
        # Named in a string, since only the fork server may import that module.
        start = "import forked_engine; forked_engine.run(*given)", {"given": (theirs, variables, log)}
        self._process, self._log = context.Process(target=exec, args=start), log
        self._process.start()
        theirs.close()
        self._connection.send(arguments)
        self._answers_due = 1

    def call(self, method, *arguments):
        self._connection.send((method, arguments))
        for _ in range(self._answers_due + 1):
            ready = wait([self._connection, self._process.sentinel], TIMEOUT)
            succeeded, result = self._connection.recv() if ready == [self._connection] else (False, None)
            if not succeeded:
                pytest.fail(f"the engine failed in or before {method}\n{self._log.read_text()[-6000:]}", pytrace=False)
        self._answers_due = 0
        return result

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()


@contextmanager
def running(folder, environment, *, spawn=False, disable="", pack=False, **options):
    """With `spawn`, the processes start as a user's do."""
    log, arguments = folder / "engine.log", ARGUMENTS | {"model": str(folder)} | options
    variables = {"FASTBACKEND_DISABLE": disable} | ({"FASTBACKEND_PACK": "1"} if pack else {})
    if (ranks := options.get("tp_size", 1)) > 1:  # SGLang would want a NUMA node for each.
        variables |= {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks), "GLOO_SOCKET_IFNAME": "lo"}
    if spawn:
        engine = Engine(arguments, environment | variables, log, TIMEOUT, "sglang")
    else:
        path = [*environment["PYTHONPATH"].split(os.pathsep), *sys.path]  # A newer Python hands this on instead.
        with patch.dict(os.environ, environment, clear=True), patch.object(sys, "path", path):
            multiprocessing.set_forkserver_preload(["forked_engine"])
            forkserver.ensure_running()
        engine = Forked(arguments, variables, log)
    with closing(engine):
        engine.log = log
        try:
            engine.call("describe")
        except ChildError as error:
            pytest.fail(f"{error}\n{error.tail}", pytrace=False)
        yield engine


def start_up_line(engine):
    [line] = [line for line in engine.log.read_text().splitlines() if "fastbackend took" in line]
    return line[line.index("fastbackend took") :]


def texts(*lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 256, (length,), generator=generator).tolist() for length in lengths]


@torch.inference_mode()
def assert_matches_transformers(requests, reference, rounding=None):
    """FP8 is allowed a root mean square error of `rounding` times the logits' spread, in each request."""
    for request in requests:
        logits = reference(torch.tensor([request.tokens])).logits[0]
        listed = [(at - 1, token, value) for at, row in request.logprobs.items() for token, value in row.items()]
        rows, tokens, found = zip(*listed, strict=True)
        errors = (torch.tensor(found) - logits.log_softmax(-1)[rows, tokens]) / logits.std()
        if rounding:
            assert errors.square().mean().sqrt() < rounding
        else:
            assert errors.abs().max() < 30 * torch.finfo(torch.float16).eps
