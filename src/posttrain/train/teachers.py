"""This module holds a stage's teachers, and turns the tokens' divergences from them into metrics."""

from typing import NamedTuple

from torch import Tensor

from posttrain.model.forward import MicroBatchOutput, ModelRunner
from posttrain.recipe.stages.options import Teacher
from posttrain.train.metrics import Metrics

_SUM, _TOKENS = "teacher {} divergence", "teacher {} tokens"


class Teachers(NamedTuple):
    runners: list[ModelRunner]
    weight: float
    """The mean divergence over the batch's tokens has this weight in the loss."""


def divergence_sums(divergences: Tensor, teacher: int, share: float) -> MicroBatchOutput:
    """Return a micro-batch's part of the sums that `teacher_metrics` reads."""
    return {_SUM.format(teacher): share * divergences.detach().sum(), _TOKENS.format(teacher): share * len(divergences)}


def teacher_metrics(totals: Metrics, teachers: list[Teacher]) -> Metrics:
    """Return the mean divergence over all tokens and, among several teachers, over those of each that had any."""
    sums, counts = ([totals.get(name.format(place), 0) for place in range(len(teachers))] for name in (_SUM, _TOKENS))
    each = zip(teachers, sums, counts, strict=True) if len(teachers) > 1 else ()
    own = {f"teacher_kl/{teacher.label}": total / count for teacher, total, count in each if count}
    return {"teacher_kl": sum(sums) / sum(counts)} | own if any(counts) else {}


def without_sums(totals: Metrics) -> Metrics:
    return {name: value for name, value in totals.items() if not name.startswith("teacher ")}
