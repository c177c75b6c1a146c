"""Random steps of a server, as the terms of attention cases."""

from collections.abc import Callable
from random import Random

MOST_TOKENS = 8192  # of a step, as vLLM's server schedules them on an H100
_MOST_REQUESTS, _LONGEST = 256, 32768
_LENGTHS_IN_A_BATCH = 4


def log_uniform(rng: Random, least: int, most: int) -> int:
    return round(least * (most / least) ** rng.random())


def _running(rng: Random, queries: int, most: int = _MOST_REQUESTS) -> str:
    """Requests that are generating, with a few lengths around a typical one."""
    requests, typical = log_uniform(rng, 1, most), log_uniform(rng, 256, _LONGEST)
    counts = [len(range(first, requests, _LENGTHS_IN_A_BATCH)) for first in range(min(requests, _LENGTHS_IN_A_BATCH))]
    return "+".join(f"{count}x{queries}/{queries + int(typical * rng.lognormvariate(0, 0.6))}" for count in counts)


def decode(rng: Random) -> str:
    return _running(rng, 1)


def speculative(rng: Random) -> str:
    return _running(rng, rng.choice([2, 3, 4, 6]), most=64)


def prefill(rng: Random) -> str:
    """New prompts, of which the last is cut at the step's budget."""
    terms, left = [], MOST_TOKENS - _MOST_REQUESTS
    for _ in range(log_uniform(rng, 1, 6)):
        if tokens := min(left, log_uniform(rng, 64, 2 * MOST_TOKENS)):
            terms.append(f"1x{tokens}/{tokens}")
            left -= tokens
    return "+".join(terms)


def follow_up(rng: Random) -> str:
    """A turn after a cached history, or a later chunk of a long prompt."""
    tokens = log_uniform(rng, 16, 4096)
    return f"1x{tokens}/{tokens + log_uniform(rng, 512, _LONGEST)}"


def mixed(rng: Random) -> str:
    return f"{decode(rng)}+{rng.choice([prefill, follow_up])(rng)}"


def shared(rng: Random) -> str:
    groups = log_uniform(rng, 1, 8)
    requests = log_uniform(rng, 2, _MOST_REQUESTS // groups)
    return f"{groups}x{requests}x1/{log_uniform(rng, 256, _LONGEST)},{log_uniform(rng, 32, 2048)}"


def tree(rng: Random) -> str:
    return f"{_running(rng, rng.choice([8, 16, 32, 64]), most=32)}@tree{rng.choice([2, 4])}"


def sequences(rng: Random, least: int, most: int) -> str:
    """For an encoder."""
    lengths = [log_uniform(rng, least, most) for _ in range(log_uniform(rng, 1, _LENGTHS_IN_A_BATCH))]
    counts = (log_uniform(rng, 1, max(1, MOST_TOKENS // len(lengths) // length)) for length in lengths)
    return "+".join(f"{count}x{length}/{length}" for count, length in zip(counts, lengths, strict=True)) + "@encoder"


SHARES: dict[Callable[[Random], str], int] = {
    decode: 6, speculative: 2, prefill: 3, follow_up: 3, mixed: 4, shared: 2, tree: 1,
}  # fmt: skip
