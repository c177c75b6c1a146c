"""`fastbackend compare` without a GPU: its arithmetic, and its child processes on a scripted stand-in for vLLM."""

import csv
import gzip
import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import closing
from pathlib import Path

import pytest
import torch

import fastbackend
from fastbackend.bench.models import resolve_model
from fastbackend.cli import compare
from fastbackend.compare.accuracy import Agreement, Scored
from fastbackend.compare.engine import STOCK, variant_environment
from fastbackend.compare.process import Child, ChildError
from fastbackend.compare.trace import graph_replays, read_kernels, write_profile
from fastbackend.compare.workloads import WORKLOADS, Run, Timing, Workload

# A step takes 2 ms on stock and 1 ms on fastbackend. SCRIPT says how the fastbackend engine goes wrong.
FAKE_VLLM = """
import os, time
from types import SimpleNamespace as Record

__version__ = "0.0"
SamplingParams = Record
OURS = os.environ.get("VLLM_ATTENTION_BACKEND") == "FASTBACKEND"
SCRIPT = os.environ.get("SCRIPT") if OURS else None
PACKED = os.environ.get("FASTBACKEND_PACK") == "1" and SCRIPT != "packs nothing"

class LLM:
    def __init__(self, **arguments):
        if SCRIPT == "fails to start":
            raise MemoryError("no room for the weights")
        print(f"Model loading took {11.5 if PACKED else 15} GiB memory and {3 + PACKED}.25 seconds", flush=True)
        model = Record(max_model_len=8192, skip_tokenizer_init=True, get_vocab_size=lambda: 1000)
        config = Record(model_config=model, cache_config=Record(kv_cache_size_tokens=19900 if OURS else 20000))
        processor = Record(process_outputs=lambda outputs, engine_core_timestamp: None)
        self.llm_engine = Record(vllm_config=config, output_processor=processor)

    def collective_rpc(self, method, args):
        if method == "probe_zero_biases":
            return [print("biases are zero", flush=True)]
        launches = {"packed_gemm" if PACKED else "gemm": 1} if OURS and SCRIPT != "is not loaded" else {}
        return [{"probe_device": "Test GPU", "probe_launches": launches}[method]]

    def generate(self, prompts, sampling, use_tqdm):
        if SCRIPT == "crashes in chat" and len(prompts) == 32:
            os._exit(3)
        print("prompt", *prompts[0]["prompt_token_ids"][:8], flush=True)
        due = time.monotonic()
        for step in range(max(options.max_tokens for options in sampling)):
            due += 0.001 if OURS else 0.002
            time.sleep(max(0, due - time.monotonic()))
            outputs = [Record(request_id=i, new_token_ids=[7]) for i, o in enumerate(sampling) if step < o.max_tokens]
            self.llm_engine.output_processor.process_outputs(outputs, engine_core_timestamp=due)
        row = {7: Record(logprob=-1.25 if OURS else -1.0)}
        new = [Record(token_ids=[7] * o.max_tokens, logprobs=[row] * o.max_tokens) for o in sampling]
        return [Record(**p, outputs=[o], prompt_logprobs=None, num_cached_tokens=0) for p, o in zip(prompts, new)]
"""


def run_compare(command):
    parser = ArgumentParser()
    compare.add_parser(parser.add_subparsers())
    options = parser.parse_args(["compare", *command.split()])
    options.run(options)


@pytest.fixture
def fake_vllm(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(FAKE_VLLM)
    paths = [tmp_path, Path(fastbackend.__file__).parents[1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(path) for path in paths if path))
    monkeypatch.setattr(compare, "require_gpu", lambda: "Test GPU")
    monkeypatch.setattr(compare, "find_spec", lambda name: True)
    monkeypatch.chdir(tmp_path)


def read_sides():
    return json.loads(Path("results.json").read_text())["sides"]


def test_compare_reports_speed_latency_capacity_and_agreement(fake_vllm, capsys):
    run_compare("llama-3.2-1b --workloads single long --json results.json --chart chart.svg --output logs")
    sides = read_sides()
    timing = sides["fastbackend"]["timings"]["single"]
    assert len(timing["runs"]) == 3
    assert 1.3 < timing["speedup"] < 3
    assert timing["warm_up_seconds"] >= 0.256 and timing["warm_up_seconds"] not in timing["runs"]
    assert (
        timing["warm_up_speedup"] == sides["stock"]["timings"]["single"]["warm_up_seconds"] / timing["warm_up_seconds"]
    )
    assert timing["inter_token"]["median_ms"] == pytest.approx(1, rel=1e-3)
    assert sides["stock"]["timings"]["single"]["inter_token"]["p99_ms"] == pytest.approx(2, rel=1e-3)
    assert sides["fastbackend"]["agreement"]["mean_difference"] == 0.25
    printed = capsys.readouterr().out
    assert f"{timing['speedup']:.3f}x" in printed
    assert "19,900 (-0.50%)" in printed
    assert "long (4 x 32000/128) was skipped" in printed
    assert f"{timing['speedup']:.2f}x" in Path("chart.svg").read_text()


def test_pack_is_for_our_side_alone_and_must_take_effect(fake_vllm, monkeypatch, capsys):
    command = "llama-3.2-1b --pack --workloads single --repeats 1 --kv-cache-gib 1 --json results.json --output ."
    run_compare(command)
    assert [(side["packed"], side["loading"]) for side in read_sides().values()] == [
        (False, {"gib": 15, "seconds": 3.25}),
        (True, {"gib": 11.5, "seconds": 4.25}),
    ]
    assert "stock 15.00 GiB in 3.2 s, fastbackend 11.50 GiB in 4.2 s" in " ".join(capsys.readouterr().out.split())
    monkeypatch.setenv("SCRIPT", "packs nothing")
    with pytest.raises(RuntimeError, match="fastbackend packed no weights"):
        run_compare(command)


def test_each_run_has_new_prompts_that_both_engines_share(fake_vllm):
    run_compare("llama-3.2-1b --workloads single chat --repeats 2 --short-warm-up --json results.json --output .")
    stock, ours = (
        [line for line in Path(f"{variant}.log").read_text().splitlines() if line.startswith("prompt")]
        for variant in ("stock", "fastbackend")
    )
    # The first request, three runs of each workload, and the log-probabilities.
    assert stock == ours and len(set(stock)) == len(stock) == 8
    report = json.loads(Path("results.json").read_text())
    assert report["short_warm_up"] and "enable_prefix_caching" not in report["engine_arguments"]
    timing = report["sides"]["stock"]["timings"]["single"]
    assert timing["warm_up_seconds"] < 0.512 <= min(timing["runs"])


@pytest.mark.parametrize(
    "script, message, kept",
    [
        ("fails to start", "failed while starting: MemoryError: no room for the weights", []),
        ("is not loaded", "without launching any of fastbackend's kernels", []),
        ("crashes in chat", "while running run", ["single"]),
    ],
)
def test_one_engines_failure_keeps_the_other_results(fake_vllm, monkeypatch, script, message, kept):
    monkeypatch.setenv("SCRIPT", script)
    with pytest.raises(RuntimeError, match=message):
        run_compare("llama-3.2-1b --workloads single chat --repeats 1 --kv-cache-gib 1 --json results.json --output .")
    sides = read_sides()
    assert list(sides["stock"]["timings"]) == ["single", "chat"]
    assert list(sides["fastbackend"]["timings"]) == kept


@pytest.mark.parametrize(
    "command, message",
    [
        ("llama-9", "MODEL: 'llama-9' is not a model folder"),
        ("llama-3.2-1b --together 2", "--together needs --kv-cache-gib"),
        ("llama-3.2-1b --workloads chat --profile long", "--profile: long is not among"),
        ("llama-3.2-1b --chart chart.txt", "--chart: chart.txt must end in"),
    ],
)
def test_options_that_do_not_fit_are_refused(command, message):
    with pytest.raises(ValueError, match=message):
        run_compare(command)


@pytest.mark.parametrize(
    "option",
    ["--repeats 0", "--kv-cache-gib nan", "--timeout soon", "--engine-args [1]", "--engine-args {", "--workloads x"],
)
def test_bad_values_are_refused_by_name(option, capsys):
    with pytest.raises(SystemExit):
        run_compare(f"llama-3.2-1b {option}")
    assert f"argument {option.split()[0]}:" in capsys.readouterr().err


def test_variants_differ_only_in_what_they_choose(monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FASTBACKEND")
    assert "VLLM_ATTENTION_BACKEND" not in variant_environment(STOCK)
    assert variant_environment("attention")["FASTBACKEND_DISABLE"] == "linear,fusion,experts"
    assert variant_environment("attention+linear")["FASTBACKEND_DISABLE"] == "fusion,experts"


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.2-3b", 3_212_749_824),
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-8b-int4", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3-8b-fp8", 8_190_735_360),
    ],
)
def test_shapes_have_the_published_number_of_parameters(name, parameters):
    model = resolve_model(name)
    config = json.loads((model.folder / "config.json").read_text())
    attention = 2 * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    layers = config["num_hidden_layers"] * (attention + 3 * config["intermediate_size"] + 2)
    embeddings = config["vocab_size"] * (1 if config["tie_word_embeddings"] else 2)
    head_norms = 2 * config["head_dim"] * config["num_hidden_layers"] if config["model_type"] == "qwen3" else 0
    assert config["hidden_size"] * (layers + embeddings + 1) + head_norms == parameters
    assert not model.has_weights


@pytest.mark.parametrize("name, parameters", [("qwen3-30b-a3b", 30_532_122_624), ("gpt-oss-20b", 20_914_757_184)])
def test_mixtures_have_the_published_number_of_parameters(name, parameters):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(resolve_model(name).location)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == parameters


def test_a_mixture_gets_even_routing_a_step_for_its_experts_and_a_note(fake_vllm, monkeypatch, capsys):
    monkeypatch.setattr(compare, "PARTS", {})
    run_compare("gpt-oss-20b --parts --workloads single --repeats 1 --kv-cache-gib 1 --json results.json --output .")
    sides = read_sides()
    assert sides["all-but-experts"]["disabled"] == "experts"
    assert all("biases are zero" in Path(f"{variant}.log").read_text() for variant in sides)
    assert "The experts ran on stock's kernels" in capsys.readouterr().out


def test_folders_and_hub_ids_are_told_apart(tmp_path):
    with pytest.raises(ValueError, match="has no config"):
        resolve_model(str(tmp_path))
    (tmp_path / "config.json").touch()
    (tmp_path / "model.safetensors").touch()
    assert resolve_model(str(tmp_path)).has_weights
    assert resolve_model("owner/name").folder is None


def test_mixed_lengths_vary_within_their_ranges_and_repeat():
    lengths = WORKLOADS["mixed"].lengths()
    assert lengths == WORKLOADS["mixed"].lengths() and len(set(lengths)) > 250
    assert all(128 <= inputs <= 2048 and 32 <= outputs <= 256 for inputs, outputs in lengths)


def test_agents_share_their_prefix_and_nothing_more():
    agents = WORKLOADS["agents"]
    prompts = agents.prompts(100_000, "seed")
    assert [len(prompt) for prompt in prompts] == [8192 + 256] * 64
    assert len({tuple(prompt[:8192]) for prompt in prompts}) == 1 and len({prompt[8192] for prompt in prompts}) == 64
    assert (str(agents), agents.cache_tokens()) == ("64 x 8192+256/256", 8192 + 64 * 512)


def test_tokens_that_arrive_together_share_their_wait():
    arrivals = [[(0.1, 1), (0.4, 3)], [(0.3, 1), (0.5, 1), (0.6, 1), (1.0, 1)]]
    timing = Timing.of(Workload(2, (10, 10), (4, 4)), [Run(seconds, arrivals) for seconds in (9.0, 1.0, 2.0)])
    assert (timing.seconds, timing.tokens_per_second, timing.output_tokens_per_second) == (2, 14, 4)
    assert (timing.first_token.median_ms, timing.first_token.p99_ms) == pytest.approx((200, 300))
    assert (timing.inter_token.median_ms, timing.inter_token.p99_ms) == pytest.approx((100, 400))


def test_agreement_stops_where_the_continuations_part():
    first = Scored([1, 2, 3, 4], 2, 0, {1: {2: -1.0}, 2: {3: -0.5, 5: -0.6}, 3: {4: -0.1}})
    second = Scored([1, 2, 5, 4], 2, 0, {1: {2: -1.1}, 2: {5: -0.5, 3: -0.8}, 3: {4: -9.0}})
    assert vars(Agreement.of([first], [second])) == pytest.approx(
        {"positions": 2, "mean_difference": 0.2, "max_difference": 0.3, "same_top_token": 0.5}
    )


def test_a_profile_counts_overlapped_time_once(tmp_path):
    rows = [("kernel", "b", 104, 10, 2), ("kernel", "a", 100, 10, 2), ("cuda_runtime", "launch", 90, 5, 2)]
    rows.append(("gpu_memcpy", "copy", 120, 5, 3))
    events = [{"cat": c, "name": n, "ts": ts, "dur": dur, "args": {"correlation": at}} for c, n, ts, dur, at in rows]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [*events, {"ph": "M"}]}))
    kernels = read_kernels(tmp_path / "trace.json")
    assert graph_replays(kernels) == [kernels[:2]]
    write_profile(kernels, tmp_path / "run")
    with gzip.open(tmp_path / "run.timeline.csv.gz", "rt") as file:
        timeline = [(row["name"], float(row["start_us"]), float(row["added_us"])) for row in csv.DictReader(file)]
    assert timeline == [("a", 0, 10), ("b", 4, 4), ("copy", 20, 5)]
    table = [line.split() for line in (tmp_path / "run.kernels.txt").read_text().splitlines()[2:]]
    assert [(row[0], row[-1]) for row in table] == [("40.0%", "a"), ("20.0%", "copy"), ("16.0%", "b")]


# Starts a grandchild that ignores SIGTERM, and prints its process id.
FAMILY = ["sh", "-c", "(trap '' TERM; exec sleep 300) & echo $!; wait"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_a_timeout_ends_the_whole_family(tmp_path):
    log = tmp_path / "log"
    with closing(Child(FAMILY, os.environ, log)) as child:
        eventually(log.read_text)
        with pytest.raises(ChildError, match="timed out while waiting") as caught:
            child.wait_until(lambda: False, time.monotonic(), "waiting")
        eventually(lambda: has_ended(int(caught.value.tail)))


def test_children_end_when_their_parent_is_killed(fake_vllm, tmp_path):
    log = tmp_path / "log"
    program = "import os, pathlib, time; from fastbackend.compare.process import Child; "
    program += f"child = Child({FAMILY}, os.environ, pathlib.Path('log')); time.sleep(300)"
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            eventually(lambda: log.exists() and log.read_text())
            assert not has_ended(int(log.read_text()))
        finally:
            parent.kill()
    eventually(lambda: has_ended(int(log.read_text())))
