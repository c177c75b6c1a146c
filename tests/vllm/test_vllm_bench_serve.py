"""vLLM's own parsers and client on the commands of `fastbackend compare --request-rate`."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from vllm.utils.argparse_utils import FlexibleArgumentParser

from fastbackend.bench.models import resolve_model
from fastbackend.compare.comparison import Settings
from fastbackend.compare.server import HOST, client_flags, server_flags, write_tokenizer
from fastbackend.compare.serving import FIGURES, Serving
from fastbackend.compare.workloads import Workload


@pytest.fixture
def server():
    """Streams the tokens that a completion asks for, and keeps the requests in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/completions":
                return self.send_error(404)
            stub.asked.append(body)
            self.send_response(200)
            self.end_headers()
            chunks = [{"choices": [{"text": " w1"}]}] * body["max_tokens"]
            for chunk in *chunks, {"usage": {"completion_tokens": len(chunks)}}:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    with ThreadingHTTPServer((HOST, 0), Handler) as stub:
        stub.asked = []
        Thread(target=stub.serve_forever, daemon=True).start()
        yield stub
        stub.shutdown()


@pytest.fixture
def serving(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 5000}))
    arguments = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 8]}}
    return Serving(Settings(resolve_model(str(tmp_path)), {}, tmp_path, cache_gib=2, engine_arguments=arguments), 1)


def test_the_server_takes_its_flags(serving):
    from vllm.entrypoints.cli.serve import make_arg_parser

    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(server_flags(serving.arguments, 1234))
    assert (parsed.host, parsed.port, parsed.load_format, parsed.kv_cache_memory_bytes) == (
        HOST,
        1234,
        "dummy",
        2 << 30,
    )
    assert parsed.compilation_config.cudagraph_capture_sizes == [1, 8] and not parsed.skip_tokenizer_init


def test_the_client_sends_the_workload_and_nothing_before_it(serving, server, tmp_path, monkeypatch):
    from vllm.benchmarks import serve

    monkeypatch.setattr(serve, "freeze_gc_heap", lambda: None)
    monkeypatch.setenv("no_proxy", HOST)
    write_tokenizer(serving.settings.model, serving.arguments["tokenizer"])
    workload, result = Workload(12, (20, 60), (3, 9), shared=16), tmp_path / "result.json"
    serve.add_cli_args(parser := FlexibleArgumentParser())
    serve.main(parser.parse_args(client_flags(serving.arguments, server.server_port, workload, 200, 1, result)))

    figures = json.loads(result.read_text())
    assert figures["completed"] == len(server.asked) == 12 and all(figures[name] > 0 for name in FIGURES)
    prompts = [request["prompt"].split() for request in server.asked]
    assert len({tuple(words[:16]) for words in prompts}) == 1 < len({words[16] for words in prompts})
    assert 36 <= min(map(len, prompts)) < max(map(len, prompts)) <= 76
    assert all(
        3 <= body["max_tokens"] <= 9 and body["ignore_eos"] and body["temperature"] == 0 for body in server.asked
    )
