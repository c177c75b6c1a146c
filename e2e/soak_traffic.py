"""The soak's clients. Every model is served under SmolLM2's name."""

import json
import math
import random
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection

from chat_server import CAPITALS, HOST, ask_capital, fetch
from environment import SMOLLM2
from fp32_reference import load_jittered, load_reference, position_errors

from fastbackend.compare.accuracy import Scored

SILENCE_SECONDS = 90  # a stream that says nothing for this long has hung
LONGEST_PROMPT, LONGEST_ANSWER = 3000, 600
TOKENS = range(100, 8000)
SYSTEM_PROMPT = random.Random(0).choices(TOKENS, k=2100)
# In log-probability. In an answer's steady part, rounding moves a token by a small part of this.
CLEAR_LEAD = 1.0
REPEATED_TOKENS = 24
JITTERED_PASSES = 4


def random_prompt(rng, sharing):
    """With `sharing`, so many requests have one prefix that attention reads it once for them."""
    if sharing and rng.random() < 0.9:
        return SYSTEM_PROMPT + rng.choices(TOKENS, k=rng.randint(1, 60))
    # A third of the prompts begin as one of a few others do, and so share cached pages with them.
    source = random.Random(rng.randrange(4)) if rng.random() < 1 / 3 else rng
    return source.choices(TOKENS, k=int(LONGEST_PROMPT ** math.sqrt(rng.random())))


def complete(port, prompt, tokens, hang_up_after=None):
    """Stream `tokens` tokens and check each one, or hang up after that many chunks."""
    body = {"model": SMOLLM2, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    body |= {"logprobs": 1, "stream": True, "stream_options": {"include_usage": True}}
    label = f"a request for {tokens} tokens after {len(prompt)}"
    with closing(HTTPConnection(HOST, port, timeout=SILENCE_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, f"{label} got {response.status} {response.read()}"
        if hang_up_after == 0:
            return "cancelled"
        chunks = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
        checked, usage = 0, {}
        for count, chunk in enumerate(chunks, 1):
            assert "error" not in chunk, f"{label} got {chunk}"
            for choice in chunk["choices"]:
                logprobs = choice["logprobs"]["token_logprobs"]
                # The likeliest token has at least an even share. A NaN arrives as null, or as vLLM's floor of -9999.
                assert all(value is not None and -20 < value <= 1e-3 for value in logprobs), f"{label} got {logprobs}"
                checked += len(logprobs)
            usage = chunk.get("usage") or usage
            if count == hang_up_after and not usage:
                return "cancelled"
    assert checked and usage.get("completion_tokens") == tokens, f"{label} ended after {checked}, with {usage}"
    return "completed"


def ask(port, country):
    answer = ask_capital(port, country)
    assert CAPITALS[country] in answer, f"the capital of {country} came out as {answer!r}"
    return "answered"


def _greedy(port, prompt):
    """Each token of the answer, with the log-probabilities of the 20 likeliest in its place."""
    body = {"model": SMOLLM2, "prompt": prompt, "max_tokens": REPEATED_TOKENS, "ignore_eos": True, "temperature": 0}
    body |= {"logprobs": 20, "return_tokens_as_token_ids": True}
    logprobs = json.loads(fetch(port, "POST", "/v1/completions", body))["choices"][0]["logprobs"]
    assert len(logprobs["tokens"]) == REPEATED_TOKENS, f"the answer after {len(prompt)} was {logprobs['tokens']}"
    rows = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    return [(_id(token), {_id(other): value for other, value in listed.items()}) for token, listed in rows]


def _id(token):
    return int(token.removeprefix("token_id:"))


def steady_part(prompt, answer, reference, jittered):
    """The answer up to the first place where rounding alone moves the reference by half of a clear lead.

    After random tokens a trained model can stand between two quite different predictions.
    """
    logprobs = {place: listed for place, (_, listed) in enumerate(answer, len(prompt))}
    request = Scored([*prompt, *(token for token, _ in answer)], len(prompt), 0, logprobs)
    moved = sum(position_errors(reference, [request], jittered) > CLEAR_LEAD / 2 for _ in range(JITTERED_PASSES))
    return answer[: int((moved.cumsum(0) == 0).sum())]


def quiet_answers(port, location, device):
    """Prompts, and the steady part of what an idle server makes of each. The reference is at `location`."""
    rng, models = random.Random(1), (load_reference(location, device), load_jittered(location, device))
    prompts = [random_prompt(rng, sharing) for sharing in (False, True) * 8]
    quiet = [(prompt, steady_part(prompt, _greedy(port, prompt), *models)) for prompt in prompts]
    lengths = [len(answer) for _, answer in quiet]
    assert sum(lengths) > len(quiet) * REPEATED_TOKENS / 2, f"too few tokens are steady to be compared: {lengths}"
    return quiet


def repeat(port, prompt, quiet):
    """Until the answers part, as they may at a near tie, a token with a clear lead must stay among the likeliest."""
    outcome = "repeated with no clear token"
    for place, ((token, before), (chosen, now)) in enumerate(zip(quiet, _greedy(port, prompt), strict=False)):
        if before[token] - min(before.values()) >= CLEAR_LEAD:
            assert token in now, f"token {place} after {len(prompt)} was {before} when idle, and is now {now}"
            outcome = "repeated"
        if chosen != token:
            break
    return outcome


def client(port, seed, deadline, sharing, quiet, knows_capitals):
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        if (kind := rng.random()) < 0.1:
            outcomes[repeat(port, *rng.choice(quiet))] += 1
        elif kind < 0.2 and knows_capitals:
            outcomes[ask(port, rng.choice(list(CAPITALS)))] += 1
        else:
            hang_up_after = rng.choice([0, 1, 5, 40]) if kind > 0.75 else None
            outcomes[complete(port, random_prompt(rng, sharing), rng.randint(1, LONGEST_ANSWER), hang_up_after)] += 1
    return outcomes
