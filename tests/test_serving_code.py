"""What runs inside a server uses only names that torch and Python promise to keep."""

import ast
import re
from pathlib import Path

import pytest

import fastbackend

PACKAGE = Path(fastbackend.__file__).parent
FORBIDDEN = re.compile(r"(unittest|mock)\b|torch\b.*\._(?!_)")


def forbidden_names(source):
    nodes, bound, names = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound[alias.asname or alias.name] = name
            names.append(name)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, dot, rest = ast.unparse(node).partition(".")
            names.append(bound.get(first, first) + dot + rest)
    # Below torch.ops are the names of other libraries' ops.
    return {name for name in names if FORBIDDEN.match(name) and not name.startswith("torch.ops.")}


@pytest.mark.parametrize(
    "source",
    ["from unittest import mock", "from torch._C import x", "import torch\ntorch._C.x", "from torch import nn\nnn._x"],
)
def test_each_spelling_is_seen(source):
    assert forbidden_names(source)


def test_no_mocks_and_no_private_torch_names():
    paths = [path for folder in ("engines", "ops") for path in (PACKAGE / folder).rglob("*.py")]
    assert len(paths) > 20
    assert {str(path): names for path in paths if (names := forbidden_names(path.read_text()))} == {}
