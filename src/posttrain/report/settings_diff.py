"""This module finds the settings in which the models of runs differ."""

import json
from collections.abc import Iterator
from typing import Any

from rich.table import Table

from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.schema import BASE
from posttrain.report.evaluations import EXPORT, RunModel
from posttrain.report.tables import table
from posttrain.store.spec import Step
from posttrain.utils.files import hash_json

RECIPE_KEYS = ("model", "chat_template", "quantize", "adapter", "seed")
FETCHES = {"data": "fetch", "rewards": "fetch-reward", "tools": "fetch-tool"}
MAX_SHOWN = 60


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    nested = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if isinstance(value, dict) or nested:
        for name, inner in enumerate(value) if nested else value.items():
            yield from _flattened(f"{key}.{name}", inner)
    elif value != []:
        yield key, value


def _made_by(model: RunModel) -> list[Step]:
    """Return the steps that the model's weights depend on, in their order."""
    steps, needed = model.run.read_lock().steps, {model.made_by.id}
    for step in reversed(steps):
        # A gate's or an evaluation's files decide no weights.
        inputs = step.inputs.items() if step.id in needed else ()
        needed |= {id for name, id in inputs if not name.startswith(("gate/", "eval", "scores/"))}
    return [step for step in steps if step.id in needed]


def _stages(model: RunModel) -> dict[str, dict[str, Any]]:
    """Return the settings of each stage that leads to the model, with a hash of what each of its files held."""
    lock, steps, found = model.run.read_lock(), _made_by(model), {}
    named = {stage_of_trial(step.stage) for step in steps if not step.fetches and step.kind != "prepare"}
    keys = {step.name: step.key[:12] for step in steps}
    for name, stage in lock.recipe["stages"].items():
        if name in named:
            found[name] = stage | _best_trial(lock.results.get(f"{name}.choose"))
            for key, fetch in FETCHES.items():
                listed = enumerate(stage.get(key, []))
                found[name][key] = [each | {"content": keys.get(f"{name}.{fetch}-{place}")} for place, each in listed]
    return found


def _best_trial(chosen: dict[str, Any] | None) -> dict[str, Any]:
    """Return the values that a sweep kept, by their dotted keys."""
    sweep = chosen["result"]["sweep"] if chosen else {"trials": []}
    return next((dict(trial["values"]) for trial in sweep["trials"] if trial["name"] == sweep["best"]), {})


def _settings(model: RunModel, stages: dict[str, dict[str, Any]], labels: dict[str, str]) -> dict[str, Any]:
    lock = model.run.read_lock()
    found = {key: lock.recipe.get(key) for key in RECIPE_KEYS} | {"stages": ", ".join(stages)}
    if model.name not in (BASE, EXPORT, *lock.recipe["stages"]) and "@" not in model.name:
        return {"model": lock.recipe["eval"]["references"][model.name]}
    found["model.content"] = next((step.key[:12] for step in lock.steps if step.stage == BASE), None)
    templates = (step.settings["template"] for step in lock.steps if step.kind == "template")
    found["chat_template.content"] = next((hash_json(text)[:12] for text in templates), None)
    found["update"] = int(model.name.partition("@")[2] or 0) or None
    return found | dict(pair for name, label in labels.items() for pair in _flattened(label, stages[name]))


def _counterparts(lineages: list[dict[str, dict[str, Any]]]) -> list[dict[str, str]]:
    """Label the stages that all models have. Those that have other names, as branches do, are paired in order."""
    shared = [name for name in lineages[0] if all(name in each for each in lineages)]
    labels = [{name: name for name in shared} for _ in lineages]
    for names in zip(*([name for name in each if name not in shared] for each in lineages), strict=False):
        if len({stages[name]["kind"] for stages, name in zip(lineages, names, strict=True)}) == 1:
            for own, name in zip(labels, names, strict=True):
                own[name] = "/".join(dict.fromkeys(names))
    return labels


def differing_settings(models: dict[str, RunModel]) -> list[dict[str, Any]]:
    """Return {key, values: {model's name: value}} for each setting that differs. A key that is not set has None."""
    if len(models) < 2:
        return []
    lineages = [_stages(model) for model in models.values()]
    parts = zip(models.items(), lineages, _counterparts(lineages), strict=True)
    settings = {name: _settings(model, stages, labels) for (name, model), stages, labels in parts}
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    rows: list[dict[str, Any]] = [
        {"key": key, "values": {name: own.get(key) for name, own in settings.items()}} for key in keys
    ]
    differing = [row for row in rows if len({json.dumps(value) for value in row["values"].values()}) > 1]
    # Another path or name already says that the content may differ.
    renamed = {str(row["key"]).removesuffix(".path").removesuffix(".hub") + ".content" for row in differing}
    return [row for row in differing if row["key"] not in renamed]


def settings_table(rows: list[dict[str, Any]]) -> Table:
    def shown(value: Any) -> str:
        text = "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
        return text if len(text) <= MAX_SHOWN else f"…{text[-MAX_SHOWN:]}"

    body = [[row["key"], *map(shown, row["values"].values())] for row in rows]
    return table(["setting", *rows[0]["values"]], body)
