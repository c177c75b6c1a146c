"""`fastbackend compare --engine sglang`, on two real engines."""

import json
import os
from pathlib import Path

from sglang_engine import ARGUMENTS, NO_GRAPHS

from fastbackend.cli import compare, main
from fastbackend.compare.workloads import Workload


def test_compare_times_both_engines_and_they_agree(checkpoint, cpu_environment, monkeypatch, tmp_path, capsys):
    folder, _ = checkpoint()
    monkeypatch.setattr(os, "environ", cpu_environment | {"CPU_HOPPER_FORK": "1"})
    monkeypatch.setattr(compare, "require_gpu", lambda: "CPU")
    monkeypatch.setitem(compare.WORKLOADS, "single", Workload(2, (30, 30), (4, 4)))
    monkeypatch.chdir(tmp_path)
    arguments = ARGUMENTS | NO_GRAPHS
    del arguments["attention_backend"], arguments["max_total_tokens"]
    options = f"--engine sglang --workloads single long --repeats 1 --kv-cache-gib {2**-9} --json out.json --output ."
    assert not main(["compare", str(folder), *options.split(), "--engine-args", json.dumps(arguments)])

    stock, ours = json.loads(Path("out.json").read_text())["sides"].values()
    assert not stock["engine"]["launches"] and ours["engine"]["launches"]["paged_attention"]
    assert stock["loading"]["seconds"] >= 0
    # 2 MiB, at 2 layers of 2 heads of 32 keys and values.
    assert stock["engine"]["cache_tokens"] == ours["engine"]["cache_tokens"] == 4096
    assert list(ours["timings"]) == ["single"] and ours["timings"]["single"]["speedup"] > 0
    assert ours["agreement"]["positions"] > 2000 and ours["agreement"]["max_difference"] < 0.05
    printed = capsys.readouterr().out
    assert f"SGLang {ours['engine']['sglang']}" in printed and "long (4 x 32000/128) was skipped" in printed
