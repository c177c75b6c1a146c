"""scripts/check-release, on a small engine with one change planted at a time."""

import importlib
from pathlib import Path

import pytest

ENGINE = {
    "__init__.py": "",
    "config.py": "class Cache:\n    dtype: str\nclass Config:\n    cache: Cache | None\n",
    "layers/__init__.py": "from .base import Base, select\n",
    "layers/base.py": """
class Base:
    def __init__(self):
        self.scale = 1
    def forward(self, x): ...
def select(name, strict): ...
def load(): ...
class OldKernel: ...
""",
}
ADAPTER = """
import torch
from vllm.config import Config
from vllm.layers import Base, base, select
try:
    from vllm.future import extra
except ImportError:
    pass
Kernel = getattr(base, "NewKernel", None) or base.OldKernel
HOOK = "vllm.layers.base:Base.forward"
class Ours(Base):
    def forward(self, x): ...
def attach(config: Config, layer):
    with replaced(base, "load", None), torch.compiler.set_stance("force_eager"):
        select("ours", strict=config.cache.dtype and layer.scale)
"""


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("", "", None),
        ("OldKernel", "NewKernel", None),
        ("OldKernel", "Kernel", "no base.OldKernel"),
        ("Base, select", "Base", "no vllm.layers.select"),
        ("dtype", "kind", "no config.cache.dtype"),
        ("def load", "def start", "no base.load"),
        ("def forward", "def run", "no vllm.layers.base:Base.forward"),
        ("self.scale", "self.gain", "nothing is called scale"),
        ("strict", "exact", "select takes no strict"),
        ("self, x", "self, x, mask", "Ours.forward is also given mask"),
        ("class Base:", "class Base:\n    @abstractmethod\n    def plan(self): ...", "lacks the abstract method plan"),
    ],
)
def test_planted_change_is_found(tmp_path, monkeypatch, old, new, problem):
    files = {f"vllm/{name}": text.replace(old, new) for name, text in ENGINE.items()} | {"ours/vllm.py": ADAPTER}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    found = importlib.import_module("releases.__main__").problems(tmp_path / "vllm", tmp_path / "ours")
    assert len(found) == bool(problem) and all(line.endswith(problem) for line in found), found
