"""The scorer routes each row to its rewards, audits them, and sums their weighted scores.

The audit runs before training. A reward must accept a row's own reference, and reject lazy replies that do no work.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row, last_question
from posttrain.data.row_filter import matches_where
from posttrain.recipe.common import as_list
from posttrain.recipe.rewards import REWARD_KINDS, Reward
from posttrain.redaction.secrets import redact
from posttrain.rewards.base import AnswerPair, Grader, Group, Masked, NoVerdictError, ScoreOrError
from posttrain.rewards.content import listed_options
from posttrain.utils.errors import RowError


def lazy_replies(row: Row) -> list[tuple[str, str]]:
    """Return the description and text of each reply that does no work."""
    prompt = last_question(row)
    replies = [("an empty reply", ""), ("a reply without words", "."), ("the prompt again", prompt)]
    if options := listed_options(prompt):
        listed = "\n".join(f"{letter}) {text}" for letter, text in options.items())
        hedged, boxed = f"The answer is {' or '.join(options)}.", " ".join(f"\\boxed{{{each}}}" for each in options)
        replies += [("every option at once", text) for text in (listed, hedged, boxed)]
    return replies


def _score_texts(grader: Grader[Any], row: Row, texts: list[str]) -> list[ScoreOrError]:
    return grader.score_groups([Group(row, [Reply.of(text, opened=False) for text in texts])])[0]


def _audit_row(grader: Grader[Any], row: Row, columns: dict[str, Any]) -> None:
    """Raise `RowError` if the reward rejects this row's reference, or accepts a lazy reply."""
    label, reference = grader.settings.label, grader.reference(row, columns)
    lazy = lazy_replies(row) + grader.lazy_replies(row)
    scores = _score_texts(grader, row, [text for _, text in lazy] + ([] if reference is None else [reference]))
    if reference is not None and (own := scores.pop()) != 1:
        why = f": {own}" if isinstance(own, NoVerdictError) else ""
        raise RowError(f"its own reference does not pass the reward '{label}'{why}")
    for (name, _), score in zip(lazy, scores, strict=True):
        if isinstance(score, float) and score > 0:
            raise RowError(f"{name} passes the reward '{label}'")


def _reference_replies(row: Row) -> list[str]:
    """Return the row's answer in each of the usual formats, since a user's reward may expect any of them."""
    forms = ("{}", "The answer is \\boxed{{{}}}.", "#### {}", "<answer>{}</answer>", "Answer: {}")
    return [form.format(answer) for answer in as_list(row.get("answer", []))[:1] for form in forms]


def _audit_warnings(grader: Grader[Any], rows: list[Row]) -> list[str]:
    """Audit a reward whose scale is unknown, so that it can cause only warnings and drop no row."""
    findings = Counter(finding for row in rows for finding in _findings(grader, row))
    label = grader.settings.label
    return [f"On {count} of {len(rows)} rows tried, the reward '{label}' {what}" for what, count in findings.items()]


def _findings(grader: Grader[Any], row: Row) -> list[str]:
    lazy, weight = lazy_replies(row), grader.settings.weight
    scores = _score_texts(grader, row, [text for _, text in lazy] + _reference_replies(row))
    earned = [weight * score if isinstance(score, float) else None for score in scores]
    by_lazy, by_reference = earned[: len(lazy)], [each for each in earned[len(lazy) :] if each is not None]
    found = [
        f"pays for {name}. RL may learn to give that."
        for (name, _), each in zip(lazy, by_lazy, strict=True)
        if each is not None and each > 0
    ]
    if None in by_lazy:
        found.append("gives a lazy reply no verdict, so that nothing trains against it.")
    known = [each for each in by_lazy if each is not None]
    if by_reference and known and max(by_reference) <= max(known):
        found.append("scores the row's own answer no higher than a lazy reply.")
    return list(dict.fromkeys(found))


# AllenAI's sets name a verifier in `dataset`. Each maps to the kinds of reward that can replace it, best first.
VERIFIERS = {
    **dict.fromkeys(("math", "gsm8k", "strict_math"), ("math", "exact", "judge")),
    **dict.fromkeys(("ifeval", "ifeval_old"), ("ifeval", "judge")),
    **dict.fromkeys(("general-quality", "general-quality_ref"), ("judge",)),
    **dict.fromkeys(("code", "code_stdio"), ("code", "judge")),
}
# These all read the `answer` column. A row that names none of them gets the first that can score it.
BY_ANSWER = ("choice", "math", "exact")
MAX_REASONS = 20
Grades = dict[str, dict[int, list[ScoreOrError]]]
"""These are each reward's results for the replies of each group, by the group's index."""


@dataclass(frozen=True)
class Verdict:
    parts: dict[str, float | None]
    total: float | None
    """The weighted sum is None, not zero, if any reward gave no verdict."""

    @property
    def masked(self) -> bool:
        return any(isinstance(score, Masked) for score in self.parts.values())


class Scorer:
    def __init__(self, rewards: Sequence[Reward], scratch: Path | None = None) -> None:
        self.graders: dict[str, Grader[Any]] = {
            reward.label: REWARD_KINDS.grader(reward.kind)(reward, scratch) for reward in rewards
        }
        self.failures: Counter[str] = Counter()
        """This counts the replies that got no verdict, by reason."""

    @property
    def own_graders(self) -> dict[str, Grader[Any]]:
        """Return the graders that score in this process."""
        return self.graders

    def connect(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        for grader in self.own_graders.values():
            grader.heartbeat = heartbeat
            grader.connect()

    @property
    def exhausted(self) -> str | None:
        return next(filter(None, (grader.exhausted for grader in self.graders.values())), None)

    def route(self, row: Row, columns: dict[str, Any], audit: bool = True) -> Row:
        """Return the row with the names of its `rewards` and the columns that they read, or raise `RowError`.

        With `audit`, a reward takes a row only if it accepts the row's own reference and no lazy reply.
        """
        named, errors, required = self._requested_rewards(columns), [], set()
        eligible: dict[str, dict[str, Any]] = {}
        for name, grader in self.graders.items():
            where = grader.settings.where
            if not (matches_where(where, columns) if where else named is None or name in named or not grader.decides):
                continue
            required |= {name} if where or name in (named or []) or grader.is_intended_for(row) else set()
            try:
                grader.check(row)
                read = grader.columns(row, columns)
                if audit and grader.audit == "drop":
                    _audit_row(grader, row | {"columns": read}, columns)
                eligible[name] = read
            except RowError as error:
                if name in required:
                    raise
                errors.append(str(error))
        kinds = {name: self.graders[name].settings.kind for name in eligible}
        redundant = [kind for kind in BY_ANSWER if any(kinds[name] == kind for name in eligible.keys() - required)][1:]
        chosen = [name for name in eligible if name in required or kinds[name] not in redundant]
        deciding = [name for name, grader in self.graders.items() if grader.decides]
        if not set(chosen).intersection(deciding or self.graders):
            why = "the row's `dataset` calls for another reward" if named == [] else "none of the rewards applies"
            raise RowError("; ".join(dict.fromkeys(errors)) or why)
        more = {key: value for name in chosen for key, value in eligible[name].items()}
        return row | {"rewards": chosen} | ({"columns": more} if more else {})

    def _requested_rewards(self, columns: dict[str, Any]) -> list[str] | None:
        """Return the rewards that a row's `reward` or `dataset` column asks for, or None if it names none."""
        kinds = {name: grader.settings.kind for name, grader in self.graders.items()}
        listed = as_list(columns["reward"]) if isinstance(columns.get("reward"), str | list) else []
        asked = {word.strip().lower() for entry in listed for word in str(entry).split(",")}
        if asked := {word for word in asked if word[:1].isalpha()}:
            if lacking := asked - {*map(str.lower, kinds), *kinds.values()}:
                raise RowError(f"the row's `reward` names '{min(lacking)[:40]}', which is not among the rewards")
            return [name for name, kind in kinds.items() if name.lower() in asked or kind in asked]
        labels = [str(label).lower() for label in as_list(columns.get("dataset"))]
        known = [VERIFIERS[label] for label in labels if label in VERIFIERS]
        if not known or not {"math", "ifeval", "code"}.intersection(kinds.values()):
            return None
        best = {next((kind for kind in options if kind in kinds.values()), None) for options in known}
        return [name for name, kind in kinds.items() if kind in best or kind == "function"]

    def warnings(self, rows: list[Row]) -> list[str]:
        """Audit the user's own rewards on a few routed rows."""
        return [
            line
            for name, grader in self.graders.items()
            if grader.audit == "warn" and grader.decides
            for line in _audit_warnings(grader, [row for row in rows if name in row["rewards"]])
        ]

    def score(self, groups: list[Group]) -> list[list[Verdict]]:
        """Score groups whose rows came from `route`."""
        parts: list[list[dict[str, float | None]]] = [[{} for _ in group.replies] for group in groups]
        asked = {name: [i for i, group in enumerate(groups) if name in group.row["rewards"]] for name in self.graders}
        for name, by_group in self._grade(groups, asked).items():
            for index, results in by_group.items():
                for scores, result in zip(parts[index], results, strict=True):
                    scores[name] = self._score_or_none(name, result)
        return [[Verdict(scores, self._total(scores)) for scores in group] for group in parts]

    def _grade(self, groups: list[Group], asked: dict[str, list[int]]) -> Grades:
        """Have each reward score the groups at its indices."""
        return {
            name: dict(zip(own, self.graders[name].score_groups([groups[index] for index in own]), strict=True))
            for name, own in asked.items()
        }

    def compare(self, pairs: list[AnswerPair]) -> list[float | None]:
        """Return the win rate of each pair's first answer. The scorer must hold one judge and nothing else."""
        ((name, judge),) = self.graders.items()
        return [self._score_or_none(name, result) for result in judge.compare(pairs)]

    def _score_or_none(self, name: str, result: ScoreOrError) -> float | None:
        if not isinstance(result, NoVerdictError):
            return result
        reason = redact(f"{name}: {result}")
        self.failures[reason if reason in self.failures or len(self.failures) < MAX_REASONS else "other reasons"] += 1
        return None

    def _total(self, scores: dict[str, float | None]) -> float | None:
        known = [self.graders[name].settings.weight * score for name, score in scores.items() if score is not None]
        return float(sum(known)) if len(known) == len(scores) else None

    def reasons(self) -> str:
        return "; ".join(f"{reason} ({count} times)" for reason, count in self.failures.most_common(3))
