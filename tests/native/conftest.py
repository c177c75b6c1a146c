import ctypes
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    library = tmp_path_factory.mktemp("native") / "schedules.so"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fsanitize=undefined", "-fno-sanitize-recover"]
    subprocess.run(["c++", *flags, f"-I{HERE.parents[1] / 'csrc'}", *HERE.glob("*.cc"), "-o", library], check=True)
    return ctypes.CDLL(str(library))
