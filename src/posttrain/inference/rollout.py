"""This module defines an inference engine's requests and results."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

Tick = Callable[[], None]
"""An engine or a learner calls this while it works, so that a long batch is not taken for a hung job."""
Likelihood = tuple[float, bool]
"""This is the summed log-prob of a given reply, and whether greedy decoding would produce it."""
NOT_FINITE = "its log-probs are not finite"
"""This is the fault of a rollout whose model has diverged."""


class Questions(NamedTuple):
    """These are several prompts that begin with the same long document. Each is `document + question`."""

    document: list[int]
    questions: list[list[int]]

    @property
    def longest(self) -> int:
        return len(self.document) + max(map(len, self.questions))


@dataclass(frozen=True)
class Seeds:
    """A reply's random numbers follow from a seed and its place among all replies, wherever and whenever it is made."""

    seed: int
    places: tuple[int, ...]  # One for each prompt of the request.
    runs: tuple[int, ...]  # All places, in this request and the others, fall into runs of these sizes.
    # Without any runs, each reply has a generator of its own, which is slower but suits any places.

    def derived(self, label: str) -> int:
        """Return a seed whose numbers are independent of those of this seed, and of any other label's."""
        return random.Random(f"{self.seed} {label}").getrandbits(62)


@dataclass(frozen=True)
class Sampling:
    stop_ids: list[int]
    max_new_tokens: int
    temperature: float  # 0 is greedy.
    sampling_params: dict[str, Any] = field(default_factory=dict)  # Such as `top_p`, in both engines' names.
    until: tuple[str, ...] = ()  # Generation may end after any of these texts.
    seeds: Seeds | None = None  # Without them, an engine goes on with its own random numbers.
    route: str | None = None  # Requests with one route go to one server.

    def for_prompts(self, indices: Iterable[int], turn: int = 0) -> Self:
        """Return the settings for some of the request's prompts. Each turn of an episode has new random numbers."""
        if (seeds := self.seeds) is None:
            return self
        seed = seeds.derived(f"turn {turn}") if turn else seeds.seed
        return replace(self, seeds=Seeds(seed, tuple(seeds.places[index] for index in indices), seeds.runs))

    def for_turns(self, indices: list[int], turns: list[int]) -> Self:
        """Return the settings for some of the request's prompts, whose episodes have reached different turns."""
        if (seeds := self.seeds) is None:
            return self
        places = (seeds.places[index] + (turn << 32) for index, turn in zip(indices, turns, strict=True))
        return replace(self, seeds=Seeds(seeds.seed, tuple(places), ()))

    def for_vllm(self) -> dict[str, Any]:
        own = {"max_tokens": self.max_new_tokens, "temperature": self.temperature, "stop_token_ids": self.stop_ids}
        stops = {"stop": list(self.until)} if self.until else {}
        return own | {"top_p": 1.0, "top_k": 0, "detokenize": bool(self.until)} | stops | self.sampling_params


@dataclass(frozen=True)
class Rollout:
    ids: list[int]  # They include the stop token, if one was reached.
    logps: list[float]  # They are taken at the temperature, before `sampling_params` apply.
    error: str | None = None
    version: int | None = None  # The number of updates behind the weights, if the server reports it.
    given: bool = False  # It is a demonstration, whose log-probs mean nothing.
    stale: int = field(default=0, kw_only=True)  # This many of the first tokens were sampled in earlier updates.

    @property
    def longest_turn(self) -> int:
        """Return the most tokens that were sampled at a stretch, which is what `max_new_tokens` limits."""
        return len(self.ids)

    @property
    def fault(self) -> str | None:
        if self.error or not self.ids:
            return self.error or "it is empty"
        if len(self.logps) != len(self.ids):
            return "its log-probs are missing"
        return None if all(map(math.isfinite, self.logps)) else NOT_FINITE
