"""Checks the fastbackend that this interpreter has installed beside vLLM. With a Hopper GPU it also serves a chat.

Usage, with that environment active: python scripts/check_installed.py [FOLDER OF SmolLM2-135M-Instruct]
"""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib import metadata
from pathlib import Path
from tempfile import mkdtemp

import torch

import fastbackend
from fastbackend.compare.engine import OURS, fixed_cache_arguments, variant_environment
from fastbackend.compare.server import HOST, SERVED_NAME, Server
from fastbackend.ops.chips import HOPPER
from fastbackend.ops.tuning import load_table, shipped_table_path

_SECONDS = 600


def require(condition: object, what: str, details: str = "") -> None:
    if not condition:
        sys.exit(f"{details}\nFAILED: {what}")
    print(f"ok: {what}", flush=True)


def check_package(device: str) -> None:
    folder = Path(fastbackend.__file__).parent
    require(not folder.is_relative_to(Path(__file__).resolve().parents[1] / "fastbackend"), f"{folder} is a copy")
    require(load_table(shipped_table_path("NVIDIA H200")).entries, "the tuning tables came with it")
    x = torch.eye(16, dtype=torch.bfloat16, device=device)
    require(torch.equal(fastbackend.linear(x, 2 * x), 2 * x), f"its library loads, and multiplies on the {device}")


def check_doctor(on_hopper: bool) -> None:
    command = ["fastbackend", "doctor", "llama-3.2-1b"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    report = done.stdout + done.stderr
    require("attention x16" in report, f"vLLM {metadata.version('vllm')} loads the plugin for a Llama", report)
    if on_hopper:
        require(done.returncode == 0, "the doctor finds no problem", report)


def check_server(model: str) -> None:
    log = Path(mkdtemp(prefix="fastbackend-install-"), "server.log")
    arguments = {"model": model} | fixed_cache_arguments(0.5)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": SERVED_NAME, "messages": [question], "temperature": 0, "max_tokens": 24})
    with closing(Server(arguments, variant_environment(OURS, pack=True), log, _SECONDS)) as server:
        server.wait()
        with closing(HTTPConnection(HOST, server.port, timeout=_SECONDS)) as connection:
            connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            answer = connection.getresponse().read().decode()
    require("fastbackend took: attention" in log.read_text(errors="replace"), f"the server took our kernels ({log})")
    require("Paris" in answer, "it answers a chat", answer)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == HOPPER
    check_package("cuda" if on_hopper else "cpu")
    check_doctor(on_hopper)
    if on_hopper:
        check_server(model)
    else:
        print("skipped: serving needs a Hopper GPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
