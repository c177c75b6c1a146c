"""What an engine's arguments ask of attention for speculative decoding."""

from typing import Any, NamedTuple

# As SGLang names them once it has resolved NEXTN to EAGLE.
ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE", "NGRAM")


class Speculation(NamedTuple):
    tokens: int  # of each request, as the target verifies them and as the draft model then extends by them
    steps: int
    branches: int  # of each request in a step of the draft model
    ngram: bool

    @property
    def is_tree(self) -> bool:
        # Even at a breadth of 1, matches of several lengths and the padding each hang from the root.
        return self.ngram or self.branches > 1


def speculation_of(settings: Any) -> Speculation | None:
    """`settings` are the engine's arguments with their defaults filled in."""
    if not settings.speculative_algorithm:
        return None
    ngram = settings.speculative_algorithm == "NGRAM"
    branches = 1 if ngram else settings.speculative_eagle_topk
    return Speculation(settings.speculative_num_draft_tokens, settings.speculative_num_steps, branches, ngram)


def may_branch(arguments: Any) -> bool:
    """From the arguments as given. Without a top-k, SGLang picks one by the model."""
    has_draft_model = (arguments.speculative_algorithm or "NGRAM").upper() != "NGRAM"
    return has_draft_model and arguments.speculative_eagle_topk != 1
