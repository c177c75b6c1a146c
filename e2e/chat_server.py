"""Starts the engine's real server on loopback, chats with it, and profiles the chats."""

import json
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from environment import ENGINE, ENGINE_ARGUMENTS, SMOLLM2, TIMEOUT

from fastbackend.compare.engine import (
    OURS,
    fixed_cache_arguments,
    sglang_cache_arguments,
    variant_arguments,
    variant_environment,
)
from fastbackend.compare.process import Child
from fastbackend.compare.server import HOST, VLLM, flags, free_port
from fastbackend.compare.trace import Kernel, read_kernels, write_profile

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
VLLM_SERVE = [*VLLM, "serve", SMOLLM2]
_ADMIN_KEY = secrets.token_hex()  # SGLang 1.0.1 profiles only a server that was started with one.
_HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {_ADMIN_KEY}"}


class Served(NamedTuple):
    answers: dict[str, str]
    kernels: list[Kernel]
    log: str


def fetch(port, method, path, body=None):
    with closing(HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        connection.request(method, path, body and json.dumps(body), _HEADERS)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status} {text}")
    return text


def _is_up(port):
    try:
        fetch(port, "GET", "/health")
    except ConnectionError:
        return False
    return True


@contextmanager
def serving(command, arguments, variables, log):
    """Yields a server that has the plugin on and is up, and its port."""
    port = free_port()
    command = [*command, *flags({"host": HOST, "port": port} | arguments | ENGINE_ARGUMENTS)]
    with closing(Child(command, variant_environment(OURS) | variables, log)) as server:
        server.wait_until(lambda: _is_up(port), time.monotonic() + TIMEOUT, "starting")
        yield server, port


def ask_capital(port, country):
    question = {"role": "user", "content": f"What is the capital of {country}?"}
    body = {"model": SMOLLM2, "messages": [question], "temperature": 0, "max_tokens": 24}
    return json.loads(fetch(port, "POST", "/v1/chat/completions", body))["choices"][0]["message"]["content"]


def _vllm_server(traces):
    """The command, its arguments, and the request that starts a profile."""
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": traces,
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return VLLM_SERVE, {"profiler_config": profiler, **fixed_cache_arguments(0.5)}, None


def _sglang_server(traces):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", SMOLLM2]
    arguments = variant_arguments(OURS, ENGINE) | sglang_cache_arguments(16384) | {"sampling_backend": "pytorch"}
    arguments |= {"cuda_graph_bs_decode": [1, 4], "cuda_graph_bs_prefill": [64, 128], "admin_api_key": _ADMIN_KEY}
    return command, arguments, {"output_dir": traces, "activities": ["GPU"], "with_stack": False}


def serve_and_chat(output):
    with TemporaryDirectory() as traces:
        command, arguments, profile = {"vllm": _vllm_server, "sglang": _sglang_server}[ENGINE](traces)
        log = output / "server.log"
        with serving(command, arguments, {}, log) as (server, port):
            try:
                fetch(port, "POST", "/start_profile", profile)
                with ThreadPoolExecutor() as clients:
                    answers = list(clients.map(lambda country: ask_capital(port, country), CAPITALS))
                fetch(port, "POST", "/stop_profile")
            except OSError as error:
                raise server.fail(f"failed while serving ({error})") from error
        [trace] = Path(traces).glob("*.pt.trace.json.gz" if ENGINE == "vllm" else "*.trace.json.gz")
        kernels = read_kernels(trace)
    write_profile(kernels, output / "server.chat")
    return Served(dict(zip(CAPITALS, answers, strict=True)), kernels, log.read_text(errors="replace"))
