"""Five minutes of mixed traffic on `vllm serve` for each of a few cases, with cancellations and too small a cache.

Runs only when named: `pytest e2e/test_soak.py -s`, or for one case `pytest "e2e/test_soak.py::test_soak[smollm2]" -s`.
"""

import json
import os
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from http.client import HTTPException
from pathlib import Path

import pytest
import torch
from cases import CASES
from chat_server import fetch, serving
from environment import ENGINE, SMOLLM2, this_folder_on_the_path
from soak_traffic import client, complete, quiet_answers

from fastbackend.bench.models import resolve_model
from fastbackend.compare.engine import fixed_cache_arguments
from fastbackend.compare.server import VLLM, write_tokenizer
from fastbackend.compare.worker import Probe

SECONDS = float(os.environ.get("FASTBACKEND_E2E_SOAK_SECONDS", "300"))
ROUNDS, WARM_ROUNDS = 5, 2
CLIENTS = 64
CACHE_TOKENS = 11_000  # The clients together want about four times as many.
# Caching allocators still meet a new size now and then.
ALLOWED_GROWTH_MIB = {"gpu_tensors": 16, "gpu_reserved": 256, "host_resident": 128}
# Each case, and what it must launch beside attention.
SOAKED = {
    "smollm2": "gemm",
    "packed": "packed_gemm",
    "fp8-online": "scaled_gemm",
    "w4a16": "packed_gemm",
    "nvfp4": "packed_gemm",
    "moe-qwen3": "experts",
    "moe-fp8-blocks": "experts",
    "llama4": "gemm",
}
KNOWS_CAPITALS = "smollm2", "packed"


class SoakProbe(Probe):
    def probe_memory(self):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sizes = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident
        return {name: size >> 20 for name, size in zip(ALLOWED_GROWTH_MIB, sizes, strict=True)}


def probe(port, method):
    return json.loads(fetch(port, "POST", "/collective_rpc", {"method": method}))["results"][0]


def preemptions(port):
    counts = re.findall(r"^vllm:num_preemptions_total\S* (\S+)$", fetch(port, "GET", "/metrics"), re.MULTILINE)
    return sum(map(float, counts))


def run_round(server, number, run_client):
    deadline, sharing = time.monotonic() + SECONDS / ROUNDS, number % 2 == 1
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(run_client, number * CLIENTS + index, deadline, sharing) for index in range(CLIENTS)]
        try:
            return sum((done.result() for done in as_completed(clients)), Counter())
        except (AssertionError, OSError, HTTPException) as error:
            # Stopping the server also frees the other clients.
            raise server.fail(f"failed in round {number} ({error!r})") from error


def cache_gib(arguments):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(arguments["model"])
    element_bytes = 1 if arguments.get("kv_cache_dtype") == "fp8" else 2
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * element_bytes
    return CACHE_TOKENS * token_bytes / 2**30


def server_arguments(arguments, folder):
    if arguments.pop("skip_tokenizer_init", False):
        write_tokenizer(resolve_model(arguments["model"]), folder)
    arguments |= {"served_model_name": SMOLLM2, "max_model_len": 4096, "max_num_batched_tokens": 1024}
    arguments |= {"max_num_seqs": CLIENTS, "worker_extension_cls": f"{Path(__file__).stem}.{SoakProbe.__name__}"}
    return arguments | fixed_cache_arguments(cache_gib(arguments))


@pytest.mark.skipif(ENGINE != "vllm", reason="the soak is for vLLM")
@pytest.mark.parametrize("name", SOAKED)
def test_soak(request, output, tmp_path, name):
    if not any(Path(__file__).name in argument for argument in request.config.args):
        pytest.skip("takes five minutes: name e2e/test_soak.py to run it")
    case, outcomes, memory = CASES[name], Counter(), []
    written, reference = case.write(tmp_path / "model", "cuda")
    arguments = server_arguments(written | case.arguments, tmp_path / "model")
    variables = case.variables | {"VLLM_SERVER_DEV_MODE": "1"} | this_folder_on_the_path()  # for /collective_rpc
    command = [*VLLM, "serve", arguments.pop("model")]
    with serving(command, arguments, variables, output / f"soak.{name}.log") as (server, port):
        [taken] = re.findall(r"fastbackend took: (.*)\. Left to stock", server.log.read_text(errors="replace"))
        assert [kind for kind in case.takes if kind not in taken] == []
        quiet = quiet_answers(port, reference, "cuda")
        torch.cuda.empty_cache()  # The reference's passes took gigabytes, which other soaks may need.
        run_client = partial(client, port, quiet=quiet, knows_capitals=name in KNOWS_CAPITALS)
        launches_at_start = Counter(probe(port, "probe_launches"))
        for number in range(ROUNDS):
            outcomes += run_round(server, number, run_client)
            # A last small request, so that every round is measured with the same tensors alive.
            complete(port, [100] * 20, 8)
            memory.append(probe(port, "probe_memory"))
            print(f"{name}, round {number}: {dict(outcomes)}, {preemptions(port):.0f} preemptions, MiB {memory[-1]}")
        launches, preempted = Counter(probe(port, "probe_launches")), preemptions(port)

    assert outcomes.keys() >= {"completed", "cancelled", "repeated", *["answered"] * (name in KNOWS_CAPITALS)}
    assert preempted > 0, "the cache never ran out"
    # Replays of CUDA graphs are not counted, but long prefills run without them.
    launches -= launches_at_start
    assert launches["paged_attention"] > 0 and launches[SOAKED[name]] > 0, f"our kernels did not run: {launches}"
    for kind, allowed in ALLOWED_GROWTH_MIB.items():
        assert memory[-1][kind] - memory[WARM_ROUNDS - 1][kind] <= allowed, f"{kind} grew: {memory}"
