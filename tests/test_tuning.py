"""The tuning table: its format, merging and lookup."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastbackend.ops import tuning
from fastbackend.ops.gemm_config import GemmConfig
from fastbackend.ops.tuning import Range, load_table, lookup, merge_table, shipped_table_path, user_table_path

GPU = "NVIDIA H100 80GB HBM3"
KEY = (4096, 1024, False, "bf16")
A, B = (GemmConfig(*[value] * len(GemmConfig._fields)) for value in (1, 2))
UNSOUND = GemmConfig(*[0] * len(GemmConfig._fields))


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The user's table, with no shipped one, and with a soundness rule that does not depend on the kernels."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("FASTBACKEND_TUNING", raising=False)
    monkeypatch.setattr(tuning, "_SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(tuning, "problem", lambda config, operands: "no such tile" if config == UNSOUND else None)
    return user_table_path(GPU)


def test_shipped_tables_load_and_lie_where_lookup_searches():
    paths = list(shipped_table_path(GPU).parent.glob("*.json"))
    if not paths:
        pytest.skip("no table is shipped")
    assert [shipped_table_path(load_table(path).gpu) for path in paths] == paths


def test_a_table_of_format_1_loads_whole_and_survives_a_merge(tmp_path):
    large = GemmConfig(256, 128, 1, 0, 4)  # which no e4m3 kernel runs at this K
    key, ranges = {"n": 64, "k": 32768, "gated": False}, {"ranges": [[1, 8, *large]]}
    columns = ["first_m", "last_m", "rows", "tokens", "splits", "multicast", "stages", "tail"]
    entries = [key | ranges, key | {"fp8": True} | ranges]
    path = tmp_path / "old.json"
    path.write_text(json.dumps({"format": 1, "gpu": GPU, "columns": columns, "entries": entries}))
    expected = {(64, 32768, False, weights): [Range(1, 8, large)] for weights in ("bf16", "fp8")}
    assert load_table(path).entries == expected
    merge_table(path, GPU, {})
    assert load_table(path).entries == expected


def test_lookup_keeps_to_the_range_and_the_key(path):
    merge_table(path, GPU, {KEY: [Range(9, 16, A), Range(33, 48, B)]})
    assert [lookup(GPU, m, *KEY) for m in (8, 9, 16, 17, 48, 49)] == [None, A, A, None, B, None]
    assert lookup(GPU, 9, 4096, 1024, True) is None
    assert lookup(GPU, 9, 1024, 4096, False) is None
    assert lookup(GPU, 9, 4096, 1024, False, "fp8") is None
    assert lookup("NVIDIA H200", 9, *KEY) is None


def test_the_users_table_goes_before_the_shipped_one(path):
    merge_table(shipped_table_path(GPU), GPU, {KEY: [Range(1, 16, A)]})
    merge_table(path, GPU, {KEY: [Range(1, 8, B)]})
    assert [lookup(GPU, m, *KEY) for m in (8, 9)] == [B, A]


def test_the_environment_names_another_table(path, tmp_path, monkeypatch):
    merge_table(path, GPU, {KEY: [Range(1, 8, A)]})
    merge_table(tmp_path / "other.json", GPU, {KEY: [Range(1, 8, B)]})
    monkeypatch.setenv("FASTBACKEND_TUNING", str(tmp_path / "other.json"))
    assert lookup(GPU, 1, *KEY) == B


@pytest.mark.parametrize("name, warning", [("missing.json", "is not a file"), ("h200.json", "is for NVIDIA H200")])
def test_a_named_table_that_does_not_apply_warns_once(path, tmp_path, monkeypatch, caplog, name, warning):
    merge_table(tmp_path / "h200.json", "NVIDIA H200", {KEY: [Range(1, 8, A)]})
    monkeypatch.setenv("FASTBACKEND_TUNING", str(tmp_path / name))
    assert [lookup(GPU, m, *KEY) for m in (1, 2)] == [None, None]
    assert caplog.text.count(warning) == 1


def test_lookup_needs_no_home(path, monkeypatch, caplog):
    merge_table(shipped_table_path(GPU), GPU, {KEY: [Range(1, 8, A)]})
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", os.devnull)
    assert lookup(GPU, 1, *KEY) == A
    assert not caplog.text


def test_merging_replaces_only_the_sizes_measured_again(path):
    other = (8, 8, True, "fp8-block")
    merge_table(path, GPU, {KEY: [Range(1, 64, A)], other: [Range(1, 8, A)]})
    merge_table(path, GPU, {KEY: [Range(9, 16, B), Range(100, 128, A)]})
    split = [Range(1, 8, A), Range(9, 16, B), Range(17, 64, A), Range(100, 128, A)]
    assert load_table(path) == (GPU, {KEY: split, other: [Range(1, 8, A)]})
    merge_table(path, GPU, {KEY: [Range(9, 16, A)]})
    assert load_table(path).entries[KEY] == [Range(1, 64, A), Range(100, 128, A)]
    assert [json.loads(line.rstrip(","))["n"] for line in path.read_text().splitlines()[1:-1]] == [8, 4096]


def test_tuners_that_write_at_once_keep_each_others_entries(path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: merge_table(path, GPU, {(n, 8, False, "bf16"): [Range(1, 8, A)]}), range(1, 33)))
    assert len(load_table(path).entries) == 32


def test_a_failed_write_leaves_the_table_as_it_was(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    merge_table(path, GPU, {KEY: [Range(1, 8, A)]})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        merge_table(path, GPU, {KEY: [Range(1, 8, B)]})
    assert load_table(path).entries == {KEY: [Range(1, 8, A)]}
    assert list(path.parent.iterdir()) == [path]


def test_another_gpus_table_is_not_merged_into(path):
    merge_table(path, "NVIDIA H200", {})
    with pytest.raises(ValueError, match="is for NVIDIA H200"):
        merge_table(path, GPU, {})


def assert_refused(path, text, message):
    path.write_text(text)
    for use in (lambda: lookup(GPU, 1, *KEY), lambda: merge_table(path, GPU, {})):
        with pytest.raises(ValueError, match=message) as caught:
            use()
        assert str(path) in str(caught.value)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "damage, message",
    [
        ({"ranges": [[1, 8, *UNSOUND]]}, "no such tile"),
        ({"ranges": [[1, 8, *A[:-1]]]}, "integers first_m"),
        ({"ranges": [[1, 8.0, *A]]}, "integers first_m"),
        ({"ranges": [[9, 8, *A]]}, "first_m <= last_m"),
        ({"ranges": [[1, 8, *A], [8, 16, *B]]}, "must start after"),
        ({"gated": 1}, "exactly the fields"),
        ({"range": []}, "exactly the fields"),
        ({"k": 0}, "at least 1"),
        ({"k": 2**70}, r"at most 2\^30"),
        ({"ranges": [[1, 8, 2**70, *A[1:]]]}, r"up to 2\^30"),
        ({"weights": "int3"}, "weights .bf16, fp8, fp8-block"),
        ({"k": 8}, "repeats"),
    ],
)
def test_a_damaged_entry_is_named(path, damage, message):
    merge_table(path, GPU, {(4096, 8, False, "bf16"): [Range(1, 8, A)], KEY: [Range(1, 8, A)]})
    document = json.loads(path.read_text())
    document["entries"][1] |= damage
    assert_refused(path, json.dumps(document), rf"entry 2 \(n=4096, k=\d+\): .*{message}")


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("]}\n", "", "line 2"),
        ('"format": 2', '"format": 3', "only formats 1 and 2"),
        ('"first_m", "last_m"', '"last_m", "first_m"', "columns first_m, last_m"),
        ('"entries"', '"entry"', "entries a list"),
        ("[[1,8", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_is_named(path, old, new, message):
    merge_table(path, GPU, {KEY: [Range(1, 8, A)]})
    assert_refused(path, path.read_text().replace(old, new), message)
