"""A real SGLang `Engine` on the CPU, in a process of its own, and its distance from Transformers."""

from contextlib import closing, contextmanager

import pytest
import torch

from fastbackend.compare.engine import Engine
from fastbackend.compare.process import ChildError

CHUNK = 128
NO_GRAPHS = dict(cuda_graph_backend_prefill="disabled", cuda_graph_backend_decode="disabled")
FORK = {"CPU_HOPPER_FORK": "1"}  # A quicker start, for all but the one engine that shows that spawning works.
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


@contextmanager
def running(folder, environment, **options):
    log = folder / "engine.log"
    with closing(Engine(ARGUMENTS | {"model": str(folder)} | options, environment, log, 600, "sglang")) as engine:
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
