"""A stage that samples carries this state from one update to the next, and its checkpoints hold it in a file."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from posttrain.inference.rollout import Rollout
from posttrain.recipe.stages import Grpo
from posttrain.rewards.base import Masked
from posttrain.rewards.scorer import Verdict
from posttrain.train.experience import ExperienceMaker, ScoredGroup

SAMPLING_FILE = "sampling.pt"


@dataclass(frozen=True)
class OpenGroup:
    """This is a prompt's group from its first token until an update learns from it."""

    example: int
    rollouts: tuple[Rollout, ...]
    """These are the replies as far as they have come."""
    lag: int = 0
    """This counts the updates since the weights that began the replies."""
    scored: ScoredGroup | None = None
    """This is set once all the replies have ended."""

    @classmethod
    def of(cls, example: int, stage: Grpo) -> "OpenGroup":
        return cls(example, stage.sampled * (Rollout([], []),))

    def outdated(self) -> "OpenGroup":
        """Return the group as a later update finds it, whose weights have sampled none of its tokens so far."""
        scored = self.scored and [replace(each, rollout=_outdated(each.rollout)) for each in self.scored]
        return replace(self, rollouts=tuple(map(_outdated, self.rollouts)), scored=scored)


def _outdated(rollout: Rollout) -> Rollout:
    return replace(rollout, stale=len(rollout.ids))


@dataclass(frozen=True)
class SamplingState:
    position: int
    """This many places of the order of the prompts have been used or skipped."""
    retired: frozenset[int] = frozenset()
    groups: tuple[OpenGroup, ...] = ()
    useful_share: float = 1
    """About this share of the latest groups was worth learning from."""


def _sampling_settings(stage: Grpo) -> list[Any]:
    return [stage.group_size, stage.segments, stage.asynchronous, stage.temperature, stage.sampling_params]


def _packed_rollout(rollout: Rollout) -> list[Any]:
    ids, logps = torch.tensor(rollout.ids, dtype=torch.int32), torch.tensor(rollout.logps, dtype=torch.float64)
    return [ids, logps, rollout.error, rollout.version, rollout.given]


def _packed_verdict(verdict: Verdict) -> list[Any]:
    parts = {name: None if score is None else float(score) for name, score in verdict.parts.items()}
    return [parts, verdict.total, [name for name, score in verdict.parts.items() if isinstance(score, Masked)]]


def _packed_group(group: OpenGroup) -> dict[str, Any]:
    rollouts = [each.rollout for each in group.scored] if group.scored else group.rollouts
    verdicts = [_packed_verdict(each.verdict) for each in group.scored or []]
    return {
        "example": group.example,
        "lag": group.lag,
        "rollouts": [*map(_packed_rollout, rollouts)],
        "verdicts": verdicts,
    }


def state_bytes(state: SamplingState, stage: Grpo) -> bytes:
    record = {"position": state.position, "retired": sorted(state.retired), "useful_share": state.useful_share}
    record |= {"groups": [*map(_packed_group, state.groups)], "settings": _sampling_settings(stage)}
    torch.save(record, file := io.BytesIO())
    return file.getvalue()


def _read_group(record: dict[str, Any], experience: ExperienceMaker) -> OpenGroup:
    rollouts = tuple(Rollout(ids.tolist(), logps.tolist(), *rest) for ids, logps, *rest in record["rollouts"])
    group = OpenGroup(record["example"], rollouts, record["lag"])
    verdicts = [
        Verdict(parts | {name: Masked(parts[name]) for name in masked}, total)
        for parts, total, masked in record["verdicts"]
    ]
    return replace(group, scored=experience.with_verdicts(group.example, rollouts, verdicts)) if verdicts else group


def read_state(path: Path, experience: ExperienceMaker) -> SamplingState:
    """Read the state. A fork that samples in another way begins the open groups again."""
    record, stage = torch.load(path, weights_only=True), experience.stage
    same = record["settings"] == _sampling_settings(stage)
    groups = (
        _read_group(each, experience) if same else OpenGroup.of(each["example"], stage) for each in record["groups"]
    )
    retired = frozenset(record["retired"] if stage.retire_at else ())
    return SamplingState(record["position"], retired, tuple(groups), record["useful_share"])
