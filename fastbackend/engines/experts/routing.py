"""How a layer chooses each token's experts."""

from typing import NamedTuple

from torch import Tensor

from fastbackend import route
from fastbackend.ops.route import SCORINGS

MAX_EXPERTS, MAX_CHOSEN, _MAX_GROUPS = 1024, 32, 32
# With this many tokens for each expert, all but 2% of the weights are read whatever the padding chooses.
_FULL_LOAD = 4


class Routing(NamedTuple):
    """The arguments of `route`."""

    k: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def objection(self, experts: int) -> str | None:
        """For logits of `experts` columns."""
        if self.scoring not in SCORINGS:
            return f"the scores are {self.scoring}"
        if experts > MAX_EXPERTS or self.k > MAX_CHOSEN:
            return f"more than {MAX_EXPERTS} experts, or {MAX_CHOSEN} for a token"
        even = 1 <= self.top_groups <= self.groups <= _MAX_GROUPS and experts % self.groups == 0
        if not even or self.k > experts // self.groups * self.top_groups:
            return f"the experts do not form up to {_MAX_GROUPS} equal groups that leave enough to choose"
        return None

    def choose(
        self, logits: Tensor, bias: Tensor | None = None, padding: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights and ids. `padding` marks the rows that only fill a graph's batch."""
        weights, ids = route(logits.contiguous(), bias=bias, **self._asdict())
        tokens, experts = logits.shape
        # One more launch keeps them from reading experts that no token needs. Graphs of 1 and 2 tokens are full.
        if padding is not None and tokens > 2 and ids.numel() < _FULL_LOAD * experts:
            ids.masked_fill_(padding[:tokens, None], -1)
        return weights, ids
