"""`Grader` is the base class of every reward. It checks which rows it can score, and scores replies to them."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row
from posttrain.recipe.rewards import Reward
from posttrain.redaction.secrets import redact
from posttrain.rewards.content import has_content
from posttrain.utils.processes import cores

S = TypeVar("S", bound=Reward)
MAX_THREADS = 8


class NoVerdictError(Exception):
    """A reward could not score a reply. Failures are counted by their message."""


@dataclass(frozen=True)
class Group:
    row: Row
    replies: list[Reply]


class Masked(float):
    """This score marks a reply that should carry no loss, as when the environment was at fault."""


ScoreOrError = float | NoVerdictError
AnswerPair = tuple[Row, str, str]


class Grader(Generic[S]):
    schema: ClassVar[type[Reward]] = Reward
    """This class defines the reward's recipe keys."""
    decides: ClassVar[bool] = True
    """A deciding reward tells right from wrong. The others only shape a reply, and cannot score a row alone."""
    scores_empty: ClassVar[bool] = False
    """If this is false, a reply without a letter or digit gets 0 without a call to `score`."""
    audit: ClassVar[Literal["drop", "warn", "skip"]] = "warn"
    """This says what to do if a lazy reply earns a reward. Only a reward of 0 or 1 can drop the row."""
    first_rank_only: ClassVar[bool] = False
    """If this is true, the first rank scores all replies, as a reward with one rate limit, cap or record needs."""

    def __init__(self, settings: S, scratch: Path | None) -> None:
        self.settings = settings
        self.heartbeat: Callable[[], None] = lambda: None
        """Call this during long work, since a job that reports no progress is treated as hung."""
        self.exhausted: str | None = None
        """Once the reward can give no more verdicts, this holds the reason."""

    def check(self, row: Row) -> None:
        """Raise `RowError` if no reply to this row could be scored."""

    def is_intended_for(self, row: Row) -> bool:
        """Return whether the row plainly needs this reward, in which case a failed `check` drops the row."""
        return False

    def columns(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        """Return the extra columns that `score` reads. No others are stored with the row."""
        return {}

    def reference(self, row: Row, columns: dict[str, Any]) -> str | None:
        """Return a reply that must score 1, if the row holds one."""
        return None

    def lazy_replies(self, row: Row) -> list[tuple[str, str]]:
        """Return the description and text of each extra reply that must score 0."""
        return []

    def connect(self) -> None:
        """Raise `PosttrainError` now if scoring could not work on this machine."""

    def score(self, reply: Reply, row: Row) -> float:
        raise NotImplementedError

    def score_groups(self, groups: list[Group]) -> list[list[ScoreOrError]]:
        """Score the replies in parallel. Identical replies to a row are scored once."""
        with ThreadPoolExecutor(min(cores(), MAX_THREADS)) as threads:
            submit, score = threads.submit, self._score_or_error
            started = [{reply: submit(score, reply, g.row) for reply in dict.fromkeys(g.replies)} for g in groups]
        return [[own[reply].result() for reply in group.replies] for group, own in zip(groups, started, strict=True)]

    def compare(self, pairs: list[AnswerPair]) -> list[ScoreOrError]:
        """Return the win rate of each pair's first answer. Only a judge implements this."""
        raise NotImplementedError

    def _score_or_error(self, reply: Reply, row: Row) -> ScoreOrError:
        self.heartbeat()
        if not (self.scores_empty or has_content(reply.answer)):
            return 0.0
        try:
            return score if isinstance(score := self.score(reply, row), Masked) else float(score)
        except NoVerdictError as error:
            return error
        except Exception as error:
            return NoVerdictError(describe_error(error))


def describe_error(error: BaseException) -> str:
    return redact(f"{type(error).__name__}: {error}")[:200]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k replies, drawn from these without replacement, hold one that passes."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
