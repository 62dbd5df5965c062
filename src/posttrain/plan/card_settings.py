"""Describe a recipe's stages, models and data for the model card. The card is public, so it gets no path or address."""

from pathlib import Path
from typing import Any

from posttrain.data import licences
from posttrain.recipe.merge import Merge, is_external
from posttrain.recipe.schema import BASE, Recipe, TinyBase
from posttrain.recipe.source import Source
from posttrain.recipe.stages import BaseStage, Stage


def card_settings(recipe: Recipe, stages: list[str]) -> dict[str, Any]:
    """Describe the exported model and its `stages` for its card."""
    return {
        "run": recipe.name,  # Overrides belong to a run.
        "license": recipe.export.license if recipe.export else None,
        "seed": recipe.seed,
        "quantized": bool(recipe.quantize),
        "adapter": recipe.adapter and Path(recipe.adapter).name,
        "prefixes": any(stage.has_prefixes for name, stage in recipe.trained.items() if name in stages),
        "base": _describe_base(recipe.model),
        "references": {name: _model_name(model) for name, model in recipe.eval.references.items()},
        "stages": [_describe_stage(recipe, name) for name in stages if name not in recipe.generating],
    } | _describe_helpers(recipe, stages)


def _describe_helpers(recipe: Recipe, stages: list[str]) -> dict[str, Any]:
    """Describe the stages that made data, and the outside models that made data or taught, whose licences may bind."""
    making = {name: stage for name, stage in recipe.generating.items() if name in stages}
    teachers = {
        f"teacher/{name}/{place}": _describe_base(model)
        for name in stages
        for place, model in recipe.outside_teachers(name).items()
    }
    prompts = {name: [_describe_source(source) for source in stage.data] for name, stage in making.items()}
    return {key: value for key, value in {"teachers": teachers, "generated": prompts}.items() if value}


def _model_name(model: str) -> str:
    return Path(model).name if model.startswith("/") else model.partition("@")[0]


def _describe_base(model: str | TinyBase) -> dict[str, Any]:
    """Describe the base model. A Hub model's licence is read later, from the result of its fetch."""
    if isinstance(model, TinyBase):
        return {"name": "tiny", "origin": "generated", "licenses": [licences.OWN]}
    if model.startswith("/"):
        declared = licences.declared(licences.front_matter(Path(model)))
        return {"name": _model_name(model), "origin": "local", "licenses": declared}
    return {"name": _model_name(model), "origin": "hub", "licenses": []}


def _describe_stage(recipe: Recipe, name: str) -> dict[str, Any]:
    """Describe a stage with all its trials, since a sweep's choice is known only once it has run."""
    stage, trials = recipe.stages[name], recipe.trials_of(name).values()
    taken = [*recipe.merged(name), stage.anchor, stage.adapter] if isinstance(stage, Merge) else []
    return {
        "name": name,
        "kind": stage.kind,
        "trials": [_describe_trial(recipe, name, trial.stage) | trial.values for trial in trials],
        "data": [_describe_source(source) for source in stage.data] if isinstance(stage, Stage) else [],
        "outside": [_model_name(model) for model in taken if model and is_external(model)],
    }


def _describe_trial(recipe: Recipe, name: str, stage: BaseStage) -> dict[str, Any]:
    if isinstance(stage, Stage):
        common = stage.dump(include={"schedule", "batch_size", "max_length", "lora"}, exclude_none=True)
        rewards = {"rewards": [reward.label for reward in stage.graders]} if stage.graders else {}
        start = stage.parent or recipe.parent(name)
        return {"from": start, "learning_rate": stage.rate} | common | stage.card_settings | rewards
    assert isinstance(stage, Merge)
    anchored = stage.takes_anchor(stage.count(len(recipe.merged(name))))
    named = {"anchor": anchored and (stage.anchor or BASE), "adapter": stage.adapter}
    settings = {"of": [*map(_merged_name, recipe.merged(name))]}
    settings |= stage.dump(include={"method", "weights", "scale", "density", "seed"}, exclude_none=True)
    return settings | {key: _merged_name(model) for key, model in named.items() if model}


def _merged_name(model: str) -> str:
    return Path(model).name if model.startswith("/") else model


def _describe_source(source: Source) -> dict[str, Any]:
    stated = source.license or (source.generated and licences.OWN)
    entry: dict[str, Any] = {"licenses": [stated] if stated else []}
    if source.hub:
        part = source.file or ", ".join(filter(None, [source.config, source.split]))
        return entry | {"name": source.hub, "origin": "hub", "part": part}
    if source.stage:  # The card lists that stage's prompts and its model, with their licences.
        return {"licenses": [stated or licences.OWN], "name": f"rows of {source.stage}", "origin": "generated"}
    if source.generated:
        return entry | {"name": source.generated, "origin": "generated"}
    return entry | {"name": Path(source.label).name, "origin": "local"}
