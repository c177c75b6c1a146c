"""Log-probabilities from an engine, and how closely two engines agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from statistics import fmean


def sample_text() -> str:
    """Over ten thousand tokens of English that need no download: chapters of Python's language reference."""
    return " ".join(
        word for chapter in ("objects", "execmodel", "types", "compound") for word in topics[chapter].split()
    )


@dataclass(frozen=True)
class Scored:
    """A prompt and its greedy continuation."""

    tokens: list[int]
    prompt_length: int
    cached_tokens: int  # served by the prefix cache
    logprobs: dict[int, dict[int, float]]  # position -> the token there and the likeliest others -> log-probability


@dataclass(frozen=True)
class Agreement:
    positions: int
    mean_difference: float  # absolute, in nats, of the token that is at each position
    max_difference: float
    same_top_token: float  # the share of positions

    @classmethod
    def of(cls, baseline: Sequence[Scored], other: Sequence[Scored]) -> "Agreement":
        differences, same = [], []
        for first, second in zip(baseline, other, strict=True):
            for position, expected in sorted(first.logprobs.items()):
                token, found = first.tokens[position], second.logprobs[position]
                same.append(max(expected, key=expected.__getitem__) == max(found, key=found.__getitem__))
                # A token that is missing from the other list is no likelier than that list's last.
                differences.append(abs(expected[token] - found.get(token, min(found.values()))))
                if token != second.tokens[position]:
                    break  # from here on the two continue different texts
        return cls(len(same), fmean(differences), max(differences), fmean(same))
