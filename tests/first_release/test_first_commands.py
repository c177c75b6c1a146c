"""Every command, flag, JSON key and documented variable of the first release (commit 71c63ff)."""

import json
from pathlib import Path

import pytest
from test_bench import clock, cpu_commands  # noqa: F401
from test_compare import fake_vllm  # noqa: F401

from fastbackend.bench.models import shape_names
from fastbackend.cli import compare, doctor, main
from fastbackend.doctor import installation
from fastbackend.engines.parts import disabled_parts
from fastbackend.engines.support import chip_objection

pytestmark = pytest.mark.usefixtures("cpu_commands")

NUMBER, TEXT = (int, float), str
NO_ERROR = type(None)
FAMILIES = (
    "norm cache-write linear-decode linear-prefill linear-gated attention-decode attention-split attention-prefill "
    "attention-options fp8-linear fp8-cache"
)


def numbers(keys):
    return dict.fromkeys(keys.split(), NUMBER)


def assert_has(found, form, where="the document"):
    """`form` gives the keys that must be there, and their types. A list's one item stands for all."""
    if isinstance(form, dict):
        for key, inner in form.items():
            assert key in found, f"{where} lacks {key}"
            assert_has(found[key], inner, key)
    elif isinstance(form, list):
        assert found, f"{where} is empty"
        for item in found:
            assert_has(item, form[0], where)
    else:
        assert isinstance(found, form), f"{where} is {found!r}"


@pytest.fixture(autouse=True)
def small_model(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 128}
    Path("config.json").write_text(json.dumps(sizes))


def run(command):
    assert main([*command.split(), "--json", "out.json"]) == 0
    return json.loads(Path("out.json").read_text())


def assert_is_a_benchmark(document, peer):
    measurement = numbers("us host_us") | {"plan_us": object, "error": NO_ERROR}
    case = {"group": TEXT, "case": TEXT, **numbers("flops traffic"), "ratios": {peer: NUMBER}}
    case["measurements"] = dict.fromkeys(["fastbackend", peer], measurement)
    group = {"group": TEXT, "peer": TEXT, "worst_case": TEXT} | numbers("cases mean worst")
    form = {"title": TEXT, "gpu": TEXT, "torch": TEXT, "roofs": numbers("tflops gbps"), "groups": [group]}
    assert_has(document, form | {"cases": [case]})


def test_bench_gemm():
    document = run("bench gemm config.json --tp 1 2 --shapes 32x64:gated -m 200 --batch-invariant --plot out.svg")
    assert_is_a_benchmark(document, "cublas")
    assert {"192x64 M=200", "96x64 M=200", "32x64:gated M=200"} <= {case["case"] for case in document["cases"]}
    assert {group["group"] for group in document["groups"]} == {"linear, M > 128", "gated_linear, M > 128"}
    assert Path("out.svg").exists()
    [case] = run("bench gemm --shapes 64x128 --m 1 --fp8")["cases"]
    assert (case["case"], list(case["ratios"])) == ("64x128 fp8 M=1", ["cutlass"])


def test_bench_attention():
    heads = "--heads 4 --kv-heads 2 --head-size 64"
    document = run(f"bench attention --cases 2x1/40 2x20/20 {heads} --peers cudnn --batch-invariant --plot out.pdf")
    assert_is_a_benchmark(document, "cudnn")
    assert [group["group"] for group in document["groups"]] == ["decode", "prefill and mixed"]
    [case] = run(f"bench attention --cases 1x1/40+1x9/20 {heads} --fp8 --peers")["cases"]
    assert case["case"] == "1x1/40+1x9/20"


def test_bench_attention_knows_its_groups_and_peers(monkeypatch):
    asked = []
    monkeypatch.setattr("fastbackend.cli.bench._run", lambda args, title, cases, *_, **__: asked.extend(cases))
    assert main(["bench", "attention", "--cases", "decode", "prefill", "--peers", "fa3", "cudnn", "flashinfer"]) == 0
    assert {"32x4/4096", "1x16384/16384"} <= set(map(str, asked))


@pytest.mark.parametrize("options", ["-m 8 -o table.json", "--m 8 --output table.json --fp8"])
def test_tune(options):
    document = run(f"tune config.json --tp 2 --shapes 32x64:gated --candidates 1 {options}")
    row = numbers("m n k rank us") | {"gated": bool, "fp8": bool, "final_us": object, "error": NO_ERROR}
    row["config"] = numbers("rows tokens splits multicast stages tail")
    assert_has(document, {"gpu": TEXT, "sm_count": int, "measurements": [row]})
    assert any(row["fp8"] for row in document["measurements"]) == ("--fp8" in options)
    assert Path("table.json").exists()


@pytest.mark.usefixtures("fake_vllm")
def test_compare(monkeypatch):
    monkeypatch.setenv("FASTBACKEND_DISABLE", "fusion")
    document = run(
        'compare llama-3.2-1b --engine vllm --workloads single --repeats 1 --engine-args {"seed":1} --kv-cache-gib 0.5 '
        "--together 2 --chart out.png --output logs --timeout 200.5"
    )
    latency = numbers("median_ms p99_ms")
    timing = numbers("seconds tokens_per_second output_tokens_per_second speedup")
    side = {
        "disabled": TEXT,
        "engine": {"vllm": TEXT, "device": TEXT, "launches": dict} | numbers("context_tokens cache_tokens"),
        "timings": {"single": timing | {"runs": [NUMBER], "first_token": latency, "inter_token": latency}},
        "error": NO_ERROR,
        "log_tail": NO_ERROR,
    }
    agreement = numbers("positions mean_difference max_difference same_top_token")
    form = {"model": TEXT, "engine_arguments": {"model": TEXT, "seed": int}}
    form["workloads"] = {"single": {"requests": int, "input_range": [int], "output_range": [int]}}
    form["sides"] = {"stock": side | {"agreement": NO_ERROR}, "fastbackend": side | {"agreement": agreement}}
    assert_has(document, form)
    assert (document["format"], document["sides"]["fastbackend"]["disabled"]) == (1, "fusion")
    assert Path("out.png").exists() and Path("logs/stock.log").exists()


@pytest.mark.usefixtures("fake_vllm")
def test_compare_takes_the_other_flags_and_names(monkeypatch):
    asked = []
    monkeypatch.setattr(compare.Comparison, "run", lambda comparison, on_step: asked.append(comparison.settings))
    workloads = "single chat mixed prefill long"
    main(f"compare a/b --engine sglang --parts --workloads {workloads} --profile {workloads} --output logs".split())
    [settings] = asked
    assert {"stock", "fastbackend", "attention", "attention+linear"} <= set(settings.variants)
    assert (settings.engine, settings.profiles) == ("sglang", workloads.split())
    assert list(map(str, settings.workloads.values())) == [
        "1 x 512/256", "32 x 1024/256", "256 x 128-2048/32-256", "8 x 8192/1", "4 x 32000/128",
    ]  # fmt: skip
    assert {"llama-3.2-1b", "llama-3.2-3b", "llama-3.1-8b", "llama-3.1-70b"} <= set(shape_names())


def test_doctor(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(installation, "capability", lambda: (9, 0))
    monkeypatch.setattr(installation, "installed_version", lambda name: None)
    monkeypatch.setattr(installation, "gpu", lambda: doctor.Finding("ok", "GPU", ""))
    monkeypatch.setattr(installation, "driver", lambda: doctor.Finding("ok", "driver", ""))
    monkeypatch.setattr(installation, "tuning_tables", list)
    monkeypatch.setattr(
        doctor, "self_test", lambda families, device, head, limit: asked.append((*families, limit)) or []
    )
    assert main(["doctor", ".", "--time-limit", "7", *(f"--only={name}" for name in FAMILIES.split())]) == 0
    assert asked == [(*FAMILIES.split(), 7)]
    assert capsys.readouterr().out.endswith("All is well.\n")


def test_variables(monkeypatch):
    """`test_first_tables.py` has those of tuning, and the engines' tests those that choose the backend."""
    monkeypatch.setenv("FASTBACKEND_DISABLE", "Fusion, attention,linear")
    assert {"attention", "linear", "fusion"} <= set(disabled_parts())
    monkeypatch.setattr("fastbackend.engines.support.driver_objection", lambda: None)
    for value, taken in ("", False), ("0", False), ("1", True):
        monkeypatch.setenv("FASTBACKEND_EXPERIMENTAL_SM100", value)
        assert (chip_objection((10, 0)) is None) == taken


def test_variables_of_the_build_and_the_end_to_end_tests():
    root = Path(__file__).parents[2]
    assert "option(FASTBACKEND_BOUNDED_WAITS" in (root / "CMakeLists.txt").read_text()
    sources = "".join(path.read_text() for path in (root / "e2e").glob("*.py"))
    for name in "ENGINE", "ENGINE_ARGS", "OUTPUT", "SMOLLM2", "SOAK_SECONDS", "TIMEOUT":
        assert f'"FASTBACKEND_E2E_{name}"' in sources
