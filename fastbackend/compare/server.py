"""`vllm serve` on loopback, and `vllm bench serve` against it."""

import json
import math
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from fastbackend.bench.models import Model
from fastbackend.compare.process import Child
from fastbackend.compare.workloads import Workload

HOST = "127.0.0.1"
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]  # the `vllm` command, whose script need not be on PATH
LATENCIES = "ttft", "tpot", "itl", "e2el"
SERVED_NAME = "model"
_EXIT_SECONDS = 3


def flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Keyword arguments of an engine, as its command line spells them."""
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        elif value is not None:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def free_port() -> int:
    with socket.create_server((HOST, 0)) as free:
        return int(free.getsockname()[1])


def write_tokenizer(model: Model, folder: Path) -> None:
    """A word for each token, for a model that has only a config. The client sends text, and the server returns it."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    size = AutoConfig.from_pretrained(model.location).get_text_config().vocab_size
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def server_flags(arguments: Mapping[str, Any], port: int) -> list[str]:
    others = {name: value for name, value in arguments.items() if name != "model"}
    return [arguments["model"], *flags(others | {"served_model_name": SERVED_NAME, "host": HOST, "port": port})]


def client_flags(
    arguments: Mapping[str, Any], port: int, workload: Workload, rate: float, seed: int, result: Path
) -> list[str]:
    """`arguments` are the server's. The client sends nothing before the requests that count."""
    spans = {"input": workload.input_range, "output": workload.output_range}
    options = {
        "host": HOST,
        "port": port,
        "model": SERVED_NAME,
        "tokenizer": arguments.get("tokenizer", arguments["model"]),
        "trust_remote_code": arguments.get("trust_remote_code") or None,
        "dataset_name": "random",
        **{f"random_{side}_len": sum(span) // 2 for side, span in spans.items()},
        "random_range_ratio": {side: (high - low) / (high + low) for side, (low, high) in spans.items()},
        "random_prefix_len": workload.shared,
        "num_prompts": workload.requests,
        "request_rate": rate,
        "seed": seed,
        "num_warmups": 0,
        "ready_check_timeout_sec": 0,
        "temperature": 0,
        "ignore_eos": True,
        "percentile_metrics": ",".join(LATENCIES),
        "metric_percentiles": 99,
        "disable_tqdm": True,
        "save_result": True,
        "result_dir": result.parent,
        "result_filename": result.name,
    }
    return list(flags(options))


class Server:
    """Starts without waiting. `timeout` bounds the start and each later run."""

    def __init__(self, arguments: Mapping[str, Any], environment: Mapping[str, str], log: Path, timeout: float) -> None:
        self._arguments, self._timeout, self.port = arguments, timeout, free_port()
        self._client_environment = {**environment, "no_proxy": HOST, "NO_PROXY": HOST}
        self._start_deadline = time.monotonic() + timeout
        self.child = Child([*VLLM, "serve", *server_flags(arguments, self.port)], environment, log)

    def _is_up(self) -> bool:
        with closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, HTTPException):
                return False

    def wait(self) -> None:
        self.child.wait_until(self._is_up, self._start_deadline, "starting")

    def run(self, workload: Workload, rate: float, seed: int, result: Path) -> dict[str, Any]:
        """The client's own figures, which it also writes to `result`."""
        result.unlink(missing_ok=True)
        command = [*VLLM, "bench", "serve", *client_flags(self._arguments, self.port, workload, rate, seed, result)]
        with closing(Child(command, self._client_environment, result.with_suffix(".log"))) as client:
            self.child.wait_until(client.exited, time.monotonic() + self._timeout, "serving")
            if not result.exists():
                # A dying server drops its connections before it exits, and its log then has the cause.
                settled = time.monotonic() + _EXIT_SECONDS
                self.child.wait_until(lambda: time.monotonic() > settled, math.inf, "serving")
                raise client.fail("got no figures from its client")
        figures: dict[str, Any] = json.loads(result.read_text())
        # The client leaves failed requests out of its latencies, which would flatter the server.
        if figures["completed"] != workload.requests:
            raise self.child.fail(f"completed only {figures['completed']} of {workload.requests} requests")
        return figures

    def close(self) -> None:
        self.child.close()
