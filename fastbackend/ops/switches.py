"""Environment variables that turn something on."""

import os


def is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} must be 0, 1 or empty, got {value!r}")
    return value == "1"
