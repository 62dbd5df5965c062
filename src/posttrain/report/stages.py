"""A plan and a status both have a row for each stage. This module fills it with what the store holds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.schema import BASE
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.report.metrics import read_metrics
from posttrain.store.results import Manifest, Store
from posttrain.store.runs import Run
from posttrain.store.spec import Step


@dataclass
class StageRow:
    stage: str
    data: list[str]
    """These are the stage's sources, the models that it merges, or for the base its name."""
    tokens: int | None = None
    devices: int | None = None
    memory_gib: float | None = None
    """The peak is that of one device."""
    hours: float | None = None
    verdict: str = ""


def steps_by_stage(steps: Iterable[Step], recipe: dict[str, Any]) -> dict[str, list[Step]]:
    """Group steps by their row. What belongs to no stage counts for the base, or for the export if it follows that."""
    stages, found = recipe.get("stages", {}), defaultdict[str, list[Step]](list)
    for step in steps:
        own = stage_of_trial(step.stage).partition("@")[0]
        late = "export" in found and not step.fetches
        found[own if own in (*stages, "export") else "export" if late else BASE].append(step)
    return {name: found[name] for name in (BASE, *stages, "export") if name in found}


def _source_name(source: dict[str, Any]) -> str:
    place = next((source[key] for key in ("path", "hub", "documents", "stage", "generated") if key in source), "")
    return PurePath(place).name


def data_of(name: str, recipe: dict[str, Any]) -> list[str]:
    if name == BASE:
        return [model if isinstance(model := recipe.get("model", ""), str) else "tiny"]
    stage, names = recipe["stages"].get(name, {}), [BASE, *recipe["stages"]]
    if stage.get("kind") == "merge":
        return [
            PurePath(model).name for model in stage.get("of") or [stage.get("from") or names[names.index(name) - 1]]
        ]
    return list(map(_source_name, stage.get("data", [])))


def measured_row(
    name: str, steps: list[Step], recipe: dict[str, Any], store: Store, done: dict[str, Manifest]
) -> StageRow:
    """Sum what the stage's steps have done so far. A manifest times only the last attempt, so updates count too."""
    row, seconds = StageRow(name, data_of(name, recipe)), 0.0
    for step in {step.id: step for step in steps if not step.fetches}.values():
        manifest = done.get(step.id)
        lines = list(read_metrics(store, step, bool(manifest))) if step.kind in STAGE_KINDS else []
        timed = [line for line in lines if "tokens_per_second" in line]
        seconds += max(sum(line["seconds"] for line in timed), manifest.environment["seconds"] if manifest else 0)
        if timed:
            row.tokens = (row.tokens or 0) + round(sum(line["tokens_per_second"] * line["seconds"] for line in timed))
            row.memory_gib = max(row.memory_gib or 0, *(line.get("peak_memory_gib", 0) for line in timed))
        if manifest and (step.kind in STAGE_KINDS or not row.devices):
            row.devices = manifest.result.get("devices")
    row.hours = seconds / 3600 or None
    return row


def status_rows(run: Run, status: dict[str, Any]) -> list[StageRow]:
    lock, states = run.read_lock(), {step["name"]: step["state"] for step in status["steps"]}
    done, rows = run.store.finished(lock.steps), []
    for name, steps in steps_by_stage(lock.steps, lock.recipe).items():
        rows.append(row := measured_row(name, steps, lock.recipe, run.store, done))
        unfinished = [state for step in steps if (state := states.get(step.name, "pending")) != "done"]
        urgent = (state for state in ("failed", "running") if state in unfinished)
        row.verdict = status["gates"].get(name, {}).get("verdict") or next(urgent, [*unfinished, "done"][0])
    return rows
