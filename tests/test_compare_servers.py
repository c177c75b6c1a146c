"""`fastbackend compare --request-rate` on a scripted stand-in for the `vllm` command."""

import json
import os
from pathlib import Path

import pytest

import fastbackend
from fastbackend.cli import compare, main

# Stock's latencies are 40 ms and ours 20, but for a first run of 100. SCRIPT says how our server goes wrong.
FAKE_COMMAND = """
import json, os, socket, sys, time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

OURS = os.environ.get("VLLM_ATTENTION_BACKEND") == "FASTBACKEND"
SCRIPT = os.environ.get("SCRIPT") if OURS else None
flag = lambda name: sys.argv[sys.argv.index(name) + 1]
address, latencies = (flag("--host"), int(flag("--port"))), [100, 20, 20, 20] if OURS else [40] * 4
print(*sys.argv[1:])

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/run" and SCRIPT == "dies" and latencies[0] == 20:
            self.connection.shutdown(socket.SHUT_RDWR)
            time.sleep(0.5)  # The client ends first.
            os._exit(3)
        self.send_response(200)
        self.send_header("ms", latencies.pop(0) if self.path == "/run" else 0)
        self.end_headers()

if sys.argv[1] == "serve":
    if OURS and SCRIPT != "is not loaded":
        packed = " Weights: packed x4." * (os.environ.get("FASTBACKEND_PACK") == "1" and SCRIPT != "packs nothing")
        print(f"fastbackend took: {'nothing' if SCRIPT == 'takes nothing' else 'attention x2'}.{packed}")
    HTTPServer(address, Handler).serve_forever()
connection = HTTPConnection(*address)
connection.request("GET", "/run")
ms = int(connection.getresponse().getheader("ms"))
figures = {f"{of}_{name}_ms": ms for name in flag("--percentile-metrics").split(",") for of in ("median", "p99")}
figures |= {f"{name}_throughput": 1000 / ms for name in ("request", "output", "total_token")}
figures["completed"] = int(flag("--num-prompts")) - (SCRIPT == "drops a request")
with open(os.path.join(flag("--result-dir"), flag("--result-filename")), "w") as file:
    json.dump(figures, file)
"""


@pytest.fixture
def run_compare(tmp_path, monkeypatch):
    folder = tmp_path / "vllm" / "entrypoints" / "cli"
    folder.mkdir(parents=True)
    (folder / "main.py").write_text(FAKE_COMMAND)
    (tmp_path / "vllm" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [tmp_path, Path(fastbackend.__file__).parents[1]])))
    monkeypatch.setattr(compare, "require_gpu", lambda: "Test GPU")
    monkeypatch.setattr(compare, "find_spec", lambda name: True)
    monkeypatch.chdir(tmp_path)

    def run(*options):
        status = main(
            ["compare", "a/model", "--request-rate", "2.5", "--json", "all.json", "--output", "out", *options]
        )
        return status, json.loads(Path("all.json").read_text())["sides"]

    return run


def test_the_first_run_is_shown_beside_the_medians(run_compare, capsys):
    status, sides = run_compare(
        "--pack", "--kv-cache-gib", "1", "--engine-args", '{"host": "x", "enforce_eager": true}'
    )
    assert status == 0
    assert [run["p99_ttft_ms"] for run in sides["fastbackend"]["runs"]["mixed"]] == [100, 20, 20]
    assert set(sides["fastbackend"]["gains"]["mixed"].values()) == {2}
    printed = " ".join(capsys.readouterr().out.split())
    assert "fastbackend first 10.00 10 100.0/100.0" in printed and "median of 3 50.00 50 20.0/20.0" in printed
    assert "gain 2.00x 2.00x 2.00x/2.00x" in printed
    served = Path("out/stock.log").read_text()
    assert "--host 127.0.0.1 " in served and "--enforce-eager" in served and "--host x" not in served
    for variant in sides:
        for number in 1, 2, 3:
            assert (
                f"--num-prompts 50 --request-rate 2.5 --seed {number} "
                in Path(f"out/{variant}.mixed.{number}.log").read_text()
            )


@pytest.mark.parametrize(
    "script, message, runs",
    [
        ("is not loaded", "its log has no start-up line", 0),
        ("takes nothing", "gave fastbackend no layers: fastbackend took: nothing", 0),
        ("packs nothing", "packed no weights", 0),
        ("drops a request", "completed only 6 of 7 requests", 0),
        ("dies", "exited with status 3 while serving", 1),
    ],
)
def test_a_server_that_fails_keeps_the_other_results(run_compare, monkeypatch, script, message, runs):
    monkeypatch.setenv("SCRIPT", script)
    status, sides = run_compare("--pack", "--repeats", "2", "--requests", "7")
    assert status == 1 and message in sides["fastbackend"]["error"]
    assert [len(side["runs"].get("mixed", [])) for side in sides.values()] == [2, runs]


@pytest.mark.parametrize(
    "options, message",
    [
        ("--requests 5", "--requests needs --request-rate"),
        ("--request-rate 1 --engine sglang --profile mixed", "does not go with --engine sglang or --profile"),
    ],
)
def test_options_of_the_other_mode_are_refused(capsys, options, message):
    assert main(["compare", "a/model", *options.split()]) == 1
    assert message in capsys.readouterr().err
