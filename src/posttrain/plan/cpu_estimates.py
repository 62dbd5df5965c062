"""Estimate how long a step without a GPU takes, which decides whether GPUs may wait for it."""

import math

from posttrain.plan.counts import count_rows, published_rows
from posttrain.plan.plan import Plan
from posttrain.recipe.merge import MergeOptions
from posttrain.recipe.schema import TinyBase
from posttrain.recipe.stages import DataStage
from posttrain.store.spec import Step

# These are assumed for one node and a shared file system.
BYTES_PER_SECOND, ROWS_PER_SECOND = 500e6, 500
BF16 = 2


def cpu_seconds(plan: Plan, step: Step) -> float:
    """Return infinity if the time is unknown, or if the step asks for a job of its own."""
    if step.adopt_only or step.settings.get("resources"):
        return math.inf
    if step.kind == "prepare":
        # Data that exists before the run is prepared first, so that a fault in it costs no GPU time.
        stage = plan.recipe.reading[step.stage]
        return _rows(plan, stage) / ROWS_PER_SECOND if any(source.stage for source in stage.data) else math.inf
    unknown = 1 if isinstance(plan.recipe.model, TinyBase) else math.inf
    return _model_passes(step) * BF16 * (plan.dims.parameters if plan.dims else unknown) / BYTES_PER_SECOND


def _model_passes(step: Step) -> float:
    """Count how often a step reads or writes a model. Its inputs and its result are also read to be hashed."""
    match step.kind:
        case "merge":
            sources = MergeOptions(**step.settings["blend"]).count(len(step.settings["sources"]))
            return 2 * (sources + len(step.settings["anchor"])) + 3
        case "choose":
            return len(step.settings["trials"]) + 1
        case _:
            return {"export": 5, "card": 3}.get(step.kind, math.inf)


def _rows(plan: Plan, stage: DataStage) -> float:
    total = 0.0
    for source in stage.data:
        if maker := plan.recipe.generating.get(source.stage or ""):
            total += maker.group_size * _rows(plan, maker)
        else:
            total += count_rows(source, stage.rows) or published_rows(source) or math.inf
    return total
