"""One line of the doctor's report."""

from typing import Literal, NamedTuple

# Only the upper-case ones make the command fail.
Status = Literal["ok", "warning", "ERROR", "WRONG", "HANG", "CRASH"]


class Finding(NamedTuple):
    status: Status
    subject: str
    detail: str

    @property
    def failed(self) -> bool:
        return self.status.isupper()
