"""How the adapters attach to an engine, and what they say about it."""

import pytest
from torch import nn

from fastbackend.engines.hooks import guarded, hook_objection, replaced
from fastbackend.engines.report import Report


def test_missing_hook_is_named_without_a_path(tmp_path, monkeypatch):
    (tmp_path / "adapter.py").write_text("from json import renamed\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert hook_objection("json", "json:JSONDecoder.decode") is None
    assert hook_objection("json", "json:JSONDecoder.gone").endswith("has no attribute 'gone'")
    assert hook_objection("adapter").endswith("this release: cannot import name 'renamed' from 'json'")


def test_guard_reports_a_changed_engine_and_passes_on_a_bad_setting():
    report = Report()
    with guarded("fusion", report):
        len(1, 2)
    assert "Left to stock: fusion x1 (fastbackend cannot attach to this release: len()" in str(report)
    with pytest.raises(ValueError), guarded("fusion", report):
        int("a setting")


def test_replaced_attribute_comes_back_as_it_was():
    class Base:
        value = staticmethod(lambda: "stock")

    class Child(Base):
        pass

    for owner in Base, Child, Child():
        before = dict(vars(owner))
        with pytest.raises(KeyError), replaced(owner, "value", "ours"):
            assert owner.value == "ours"
            raise KeyError
        assert dict(vars(owner)) == before
    with pytest.raises(AttributeError), replaced(Base, "gone", 1):
        pass


def test_unserved_layer_counts_once_by_any_base_class():
    class Experts(nn.Sequential):
        pass

    class Shared(Experts):
        pass

    report = Report()
    report.count_unserved(nn.Sequential(Shared(Experts()), nn.ReLU(), Experts()).modules(), {"experts": ["Experts"]})
    assert str(report).endswith("Left to stock: experts x2 (fastbackend has no kernel for them).")
