"""Checks a release of vLLM or SGLang for all that the package uses of it, as read from the package's own source."""

import ast
import builtins
import re
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from releases.source import Source
from releases.uses import Uses

_ENGINES = ("vllm", "sglang")
_OURS = Path(__file__).resolve().parents[2] / "fastbackend"


def _defined_names(trees: list[ast.Module]) -> set[str]:
    names = {name for kind in vars(builtins).values() for name in dir(kind)}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef):
            names.update(ast.unparse(field.target) for field in node.body if isinstance(field, ast.AnnAssign))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def problems(package: Path, ours: Path = _OURS) -> list[str]:
    release = Source(package)
    trees = {path.relative_to(ours.parent): ast.parse(path.read_bytes()) for path in sorted(ours.rglob("*.py"))}
    names = _defined_names(list(trees.values()))
    return [
        f"{path}:{line}: {problem}"
        for path, tree in trees.items()
        if release.name in str(path)
        for line, problem in sorted(set(Uses(tree, release, names).problems()))
    ]


def _package(release: str, scratch: Path) -> Path:
    path = Path(release)
    if re.fullmatch(rf"({'|'.join(_ENGINES)})(==.+)?", release) and not path.exists():
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(scratch), release]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        [path] = scratch.iterdir()
    if path.suffix == ".whl":
        with ZipFile(path) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name.endswith(".py")])
        path = scratch
    for folder in path.resolve(), *(path / below / engine for below in ("", "python") for engine in _ENGINES):
        if folder.name in _ENGINES and (folder / "__init__.py").is_file():
            return folder
    raise ValueError(f"{release} holds no package called {' or '.join(_ENGINES)}")


def main() -> int:
    parser = ArgumentParser(prog="scripts/check-release", description=__doc__)
    parser.add_argument(
        "releases", nargs="+", metavar="RELEASE", help="vllm==VERSION, sglang (its newest), a wheel or a source folder"
    )
    failed = False
    for release in parser.parse_args().releases:
        with TemporaryDirectory() as scratch:
            try:
                found = problems(_package(release, Path(scratch)))
            except (ValueError, OSError, subprocess.CalledProcessError) as error:
                parser.error(str(error))
        print(f"{release}: {f'{len(found)} missing or changed' if found else 'has everything'}", *found, sep="\n  ")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
