"""`fastbackend doctor`: its verdicts on planted faults, on bad settings and on models."""

import ctypes
import json
import multiprocessing
import os
import re
import resource
import signal
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import torch

import fastbackend
from fastbackend.bench.models import resolve_model
from fastbackend.cli import doctor, main
from fastbackend.doctor import installation, layers
from fastbackend.doctor.families import FAMILIES, HOPPER_ONLY
from fastbackend.doctor.finding import Finding
from fastbackend.doctor.self_test import check, select, self_test
from fastbackend.ops.chips import BLACKWELL, HOPPER, max_head_size
from fastbackend.ops.tuning import shipped_table_path, user_table_path

ON_BLACKWELL = FAMILIES.keys() - set(HOPPER_ONLY)
# Stands in for the GPU: a planted family tells it from the reference's "cpu" by name.
DEVICE = "cpu:0"


def planted(fault, rig):
    yield "first", rig.normal(4, 64)
    result = rig.normal(4, 64)
    if rig.device == DEVICE and rig.dtype == torch.float16:
        fault(result)
    yield "second", result


def no_fault(result):
    assert "DOCTOR_TEST_CONTEXT_RUINED" not in os.environ


def one_wrong_element(result):
    result[2, 5] += 0.5


def one_nan(result):
    result[3, 0] = torch.nan


def hang_outside_python(result):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(600)


def hang_deaf_to_the_alarm(result):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    hang_outside_python(result)


def segfault(result):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def exit_quietly(result):
    os._exit(0)


def cuda_error(result):
    os.environ["DOCTOR_TEST_CONTEXT_RUINED"] = "1"
    raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with ...")


def test_each_fault_gets_its_verdict_and_hides_no_other(monkeypatch):
    monkeypatch.setattr("fastbackend.doctor.self_test._EXIT_SECONDS", 2)
    verdicts = {
        one_wrong_element: ("WRONG", "float16, second: wrong output in 1 of 256 elements: [2, 5]"),
        one_nan: ("WRONG", "[3, 0] is nan"),
        hang_outside_python: ("HANG", "float16: no result in 2 s"),
        hang_deaf_to_the_alarm: ("HANG", "float16: no result in 2 s"),
        segfault: ("CRASH", "float16: Segmentation fault"),
        exit_quietly: ("CRASH", "float16: exit status 0"),
        cuda_error: ("CRASH", "float16: CUDA error: an illegal memory access was encountered"),
        no_fault: ("ok", "4 results match"),
    }
    findings = list(self_test({fault.__name__: partial(planted, fault) for fault in verdicts}, DEVICE, 256, limit=2))
    for finding, (fault, (status, detail)) in zip(findings, verdicts.items(), strict=True):
        assert (finding.subject, finding.status) == (fault.__name__, status) and detail in finding.detail, finding
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("name", FAMILIES)
def test_families_are_valid_calls_with_repeatable_results(name):
    finding = check(name, FAMILIES[name], DEVICE, 64)
    assert finding.status == "ok" and not finding.detail.startswith("0 "), finding


@pytest.mark.gpu
def test_every_family_passes_on_the_gpu(capsys):
    status = main(["doctor", "--time-limit", "20"])
    report = capsys.readouterr().out
    assert re.findall(r"^ ok +(\S+) +\d+ results match", report, re.MULTILINE) == list(select([])), report
    assert status == ("ERROR" in report)


@pytest.mark.gpu
def test_families_launch_every_kernel():
    before = fastbackend.launch_counts()
    for name, family in select([]).items():
        assert check(name, family, "cuda", max_head_size(torch.cuda.get_device_capability())).status == "ok"
    launched = {kernel for kernel, count in fastbackend.launch_counts().items() if count > before.get(kernel, 0)}
    assert launched >= {"gemm", "plan_attention", "paged_attention", "write_kv", "rope_write_kv", "rms_norm"}


class Machine:
    """An H100 with a tested vLLM and its plugin, until a test changes something."""

    def __init__(self, monkeypatch, capsys):
        import transformers.modeling_utils  # noqa: F401  Its first import fails once a GPU is pretended.

        self.chip, self.versions, self.registered, self.kernels = HOPPER, {"vllm": "0.26.0"}, True, "ok"
        self.cuda, self._capsys = 13000, capsys
        monkeypatch.setattr("cuda.bindings.driver.cuDriverGetVersion", lambda: (0, self.cuda))
        for name in list(os.environ):
            if name.startswith(("FASTBACKEND_", "VLLM_", "SGLANG_")):
                monkeypatch.delenv(name)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: self.chip is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA X")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: self.chip)
        monkeypatch.setattr(installation, "installed_version", lambda name: self.versions.get(name))
        monkeypatch.setattr(metadata, "entry_points", lambda **_: ["fastbackend"] * self.registered)
        monkeypatch.setattr(
            doctor, "self_test", lambda names, *_: [Finding(self.kernels, name, "tested") for name in names]
        )

    def doctor(self, *arguments):
        status = main(["doctor", *arguments])
        return status, " ".join(self._capsys.readouterr().out.split())


@pytest.fixture
def machine(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return Machine(monkeypatch, capsys)


@pytest.mark.parametrize(
    ("change", "status", "said", "tests_kernels"),
    [
        ({}, 0, "ok vLLM 0.26.0, and the plugin is registered", True),
        ({"chip": None}, 1, "ERROR GPU torch finds no NVIDIA GPU", False),
        ({"chip": (8, 0)}, 1, "ERROR GPU NVIDIA X is left to stock code: the GPU has compute capability 8.0", False),
        ({"chip": BLACKWELL}, 0, "FASTBACKEND_EXPERIMENTAL_SM100=1 turns them on", True),
        ({"chip": BLACKWELL, "kernels": "HANG"}, 1, f"Problems found: {len(ON_BLACKWELL)}.", True),
        ({"versions": {"vllm": "0.3.0"}}, 0, "warning vLLM fastbackend is tested with 0.26 to 0.36", True),
        ({"versions": {"sglang": "9.0"}}, 0, "warning SGLang fastbackend is tested with 0.5.17 to", True),
        ({"versions": {"vllm": "0.31.2+cu130"}}, 0, "the plugin is registered ok SGLang", True),
        ({"cuda": 12080}, 1, "ERROR driver the driver runs CUDA up to 12.8, and the kernels need 13.0", False),
        ({"versions": {}}, 0, "warning vLLM not installed", True),
        ({"registered": False}, 1, "ERROR vLLM 0.26.0, and the plugin is not registered", True),
    ],
)
def test_machines(machine, change, status, said, tests_kernels):
    vars(machine).update(change)
    got, report = machine.doctor()
    assert got == status and said in report, report
    assert ("norm tested" in report) == tests_kernels
    assert report.endswith("All is well.") == (status == 0)


@pytest.mark.parametrize(
    ("name", "value", "status", "said"),
    [
        ("FASTBACKEND_DISABLE", "linear,fusion", 0, "ok FASTBACKEND_DISABLE linear,fusion"),
        ("FASTBACKEND_DISABLE", "[/lineer]", 1, "no part [/lineer]: list any of attention, linear, fusion"),
        ("FASTBACKEND_DISABLED", "linear", 1, "no such variable: fastbackend reads FASTBACKEND_DISABLE, "),
        ("fastbackend_disable", "linear", 1, "no such variable"),
        ("FASTBACKEND_EXPERIMENTAL_SM100", "yes", 1, "must be 0, 1 or empty"),
        ("FASTBACKEND_TUNING", "", 0, "ok FASTBACKEND_TUNING"),
        ("FASTBACKEND_TUNING", "no/such.json", 1, "No such file"),
        ("FASTBACKEND_TUNING", __file__, 1, "ERROR tuning table"),
        ("VLLM_ATTENTION_BACKEND", "FASTBACKED", 0, "'FASTBACKED' does not choose fastbackend"),
        ("VLLM_PLUGINS", "other", 1, "VLLM_PLUGINS does not list fastbackend"),
        ("VLLM_PLUGINS", "other,fastbackend", 0, "the plugin is registered"),
    ],
)
def test_variables(machine, monkeypatch, name, value, status, said):
    monkeypatch.setenv(name, value)
    got, report = machine.doctor()
    assert got == status and said in report, report


def test_every_variable_that_the_package_reads_is_checked():
    sources = "".join(path.read_text() for path in Path(fastbackend.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'"(FASTBACKEND_\w*[^\W_])"', sources))
    assert named == set(installation.VARIABLES)


def test_a_missing_library_is_reported_with_the_rest(machine, monkeypatch):
    monkeypatch.setattr(installation, "entry_point", lambda _: ctypes.CDLL("/no/libfastbackend.so"))
    status, report = machine.doctor()
    assert status == 1 and "ERROR fastbackend cannot load" in report and "ok vLLM" in report and "Kernels" not in report


@pytest.mark.parametrize("chip", [HOPPER, None])
@pytest.mark.parametrize("kept", [0, 1, 300, -3])
def test_a_truncated_table_is_not_blamed_on_the_kernels(machine, chip, kept):
    machine.chip, path = chip, user_table_path("NVIDIA X")
    path.parent.mkdir(parents=True)
    path.write_bytes(shipped_table_path("NVIDIA H200").read_bytes()[:kept])
    status, report = machine.doctor()
    assert status == 1 and "ERROR tuning table" in report and "is truncated: delete it" in report, report
    assert ("norm tested" in report) == ("linear-decode not tested" in report) == bool(chip)


def test_engine_arguments_need_a_model_and_vllm(machine, capsys):
    assert main(["doctor", "--enable-lora"]) == 1
    assert "--enable-lora: the engine's arguments need a MODEL" in capsys.readouterr().err
    machine.versions = {}
    assert main(["doctor", "llama-3.2-1b", "--engine-args", '{"enable_lora": true}']) == 1
    assert "need vLLM" in capsys.readouterr().err


def test_only_narrows_the_self_test(machine):
    assert re.findall(r"(\S+) tested", machine.doctor("--only", "linear-gated")[1]) == ["linear-gated"]


def changed_llama(folder, **changes):
    config = json.loads((resolve_model("llama-3.1-70b").folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("chip", "changes", "status", "said"),
    [
        (HOPPER, {"head_dim": 256}, 0, "sizes fit attention, qkv, o, gate_up, down, lm_head, add+RMSNorm, RoPE"),
        (BLACKWELL, {"head_dim": 256}, 0, "left to stock attention (the head size is not a multiple of 8 up to 128)"),
        (HOPPER, {"intermediate_size": 100}, 0, "left to stock down (the input size is not a multiple of 8)"),
        (HOPPER, {"hidden_size": 0}, 1, "hidden_size must be a whole number"),
    ],
)
def test_without_vllm_a_model_is_judged_by_its_sizes(machine, tmp_path, chip, changes, status, said):
    machine.chip, machine.versions = chip, {"sglang": "0.5.17"}
    got, report = machine.doctor(changed_llama(tmp_path, **changes))
    assert got == status and said in report, report


@pytest.mark.parametrize(("chip", "said"), [(HOPPER, "RoPE+KV write, experts"), (BLACKWELL, "left to stock experts (")])
def test_without_vllm_experts_are_judged_too(machine, chip, said):
    machine.chip, machine.versions = chip, {"sglang": "0.5.17"}
    assert said in machine.doctor("qwen3-30b-a3b")[1]


def test_a_model_that_vllm_cannot_build_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\necho 'ValueError: no such architecture'; exit 1\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    [finding] = layers.layers_in_vllm(resolve_model("llama-3.2-1b"), {}, [])
    assert finding.failed and "while building llama-3.2-1b: ValueError: no such architecture (log: " in finding.detail
