"""Five minutes of mixed traffic on `vllm serve`, with cancellations and a cache too small for it.

Runs only when named: `pytest e2e/test_soak.py -s`.
"""

import json
import math
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import pytest
import torch
from chat_server import CAPITALS, HOST, VLLM_SERVE, ask_capital, fetch, serving
from environment import SMOLLM2, this_folder_on_the_path

from fastbackend.compare.engine import fixed_cache_arguments
from fastbackend.compare.worker import Probe

SECONDS = float(os.environ.get("FASTBACKEND_E2E_SOAK_SECONDS", "300"))
ROUNDS, WARM_ROUNDS = 5, 2
CLIENTS = 64
SILENCE_SECONDS = 90  # a stream that says nothing for this long has hung
# Room for 11,000 tokens, where the clients together want about four times as many.
CACHE_GIB = 0.25
LONGEST_PROMPT, LONGEST_ANSWER = 3000, 600
# Caching allocators still meet a new size now and then.
ALLOWED_GROWTH_MIB = {"gpu_tensors": 16, "gpu_reserved": 256, "host_resident": 128}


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


def random_prompt(rng):
    # A third of the prompts begin as one of a few others do, and so share cached pages with them.
    source = random.Random(rng.randrange(4)) if rng.random() < 1 / 3 else rng
    return source.choices(range(100, 8000), k=int(LONGEST_PROMPT ** math.sqrt(rng.random())))


def complete(port, prompt, tokens, hang_up_after=None):
    """Stream `tokens` tokens and check each one, or hang up after that many chunks."""
    body = {"model": SMOLLM2, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    body |= {"logprobs": 1, "stream": True, "stream_options": {"include_usage": True}}
    label = f"a request for {tokens} tokens after {len(prompt)}"
    with closing(HTTPConnection(HOST, port, timeout=SILENCE_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, f"{label} got {response.status} {response.read()}"
        if hang_up_after == 0:
            return "cancelled"
        chunks = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
        checked, usage = 0, {}
        for count, chunk in enumerate(chunks, 1):
            assert "error" not in chunk, f"{label} got {chunk}"
            for choice in chunk["choices"]:
                logprobs = choice["logprobs"]["token_logprobs"]
                # The likeliest token has at least an even share. A NaN arrives as null, or as vLLM's floor of -9999.
                assert all(value is not None and -20 < value <= 1e-3 for value in logprobs), f"{label} got {logprobs}"
                checked += len(logprobs)
            usage = chunk.get("usage") or usage
            if count == hang_up_after and not usage:
                return "cancelled"
    assert checked and usage.get("completion_tokens") == tokens, f"{label} ended after {checked}, with {usage}"
    return "completed"


def ask(port, country):
    answer = ask_capital(port, country)
    assert CAPITALS[country] in answer, f"the capital of {country} came out as {answer!r}"
    return "answered"


def client(port, seed, deadline):
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        if (kind := rng.random()) < 0.1:
            outcomes[ask(port, rng.choice(list(CAPITALS)))] += 1
        else:
            hang_up_after = rng.choice([0, 1, 5, 40]) if kind < 0.35 else None
            outcomes[complete(port, random_prompt(rng), rng.randint(1, LONGEST_ANSWER), hang_up_after)] += 1
    return outcomes


def run_round(server, port, number):
    deadline = time.monotonic() + SECONDS / ROUNDS
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, port, number * CLIENTS + index, deadline) for index in range(CLIENTS)]
        try:
            return sum((done.result() for done in as_completed(clients)), Counter())
        except (AssertionError, OSError, HTTPException) as error:
            # Stopping the server also frees the other clients.
            raise server.fail(f"failed in round {number} ({error!r})") from error


def soak_server(log):
    arguments = {"max_model_len": 4096, "max_num_batched_tokens": 1024}
    arguments |= {"max_num_seqs": CLIENTS, "worker_extension_cls": f"{Path(__file__).stem}.{SoakProbe.__name__}"}
    variables = {"VLLM_SERVER_DEV_MODE": "1"} | this_folder_on_the_path()  # for /collective_rpc
    return serving(VLLM_SERVE, arguments | fixed_cache_arguments(CACHE_GIB), variables, log)


def test_soak(request, output):
    if not any(Path(__file__).name in argument for argument in request.config.args):
        pytest.skip("takes five minutes: name e2e/test_soak.py to run it")
    outcomes, memory = Counter(), []
    with soak_server(output / "soak.log") as (server, port):
        launches_at_start = Counter(probe(port, "probe_launches"))
        for number in range(ROUNDS):
            outcomes += run_round(server, port, number)
            # A last small request, so that every round is measured with the same tensors alive.
            ask(port, "France")
            memory.append(probe(port, "probe_memory"))
            print(f"round {number}: {dict(outcomes)}, {preemptions(port):.0f} preemptions, MiB {memory[-1]}")
        launches, preempted = Counter(probe(port, "probe_launches")) - launches_at_start, preemptions(port)

    assert outcomes.keys() == {"completed", "cancelled", "answered"}
    assert preempted > 0, "the cache never ran out"
    # Replays of CUDA graphs are not counted, so these are the prefills' attention and the LM head at least.
    assert launches["paged_attention"] > 0 and launches["gemm"] > 0, f"our kernels did not run: {launches}"
    for name, allowed in ALLOWED_GROWTH_MIB.items():
        assert memory[-1][name] - memory[WARM_ROUNDS - 1][name] <= allowed, f"{name} grew: {memory}"
