"""This module finds a run's models and their evaluations, and checks that two evaluations can be compared."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from posttrain.recipe.schema import BASE
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.recipe.tasks import Task, read_task, task_of
from posttrain.report.intervals import independent_scores
from posttrain.store.checkpoints import kept_model, kept_models
from posttrain.store.results import Store
from posttrain.store.runs import Run
from posttrain.store.spec import Step, check_format
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import hash_json, read_json

EXPORT = "export"


@dataclass(frozen=True)
class Evaluation:
    """This is a step that scores one model. Only `scores` and `questions` need it to be finished."""

    store: Store
    steps: Sequence[Step]
    step: Step

    def input(self, name: str) -> Step:
        return next(step for step in self.steps if step.id == self.step.inputs[name])

    @property
    def finished(self) -> bool:
        return self.step.id in self.store.finished(self.steps)

    @property
    def released(self) -> bool:
        """Return whether this evaluates the tasks of `eval.release`."""
        return self.input("items").name == "release.prepare"

    @cached_property
    def tasks(self) -> dict[str, Task]:
        return {name: read_task(task) for name, task in self.input("items").settings["tasks"].items()}

    @cached_property
    def scores(self) -> dict[str, dict[str, Any]]:
        path = self.store.folder(self.step.id) / "eval.json"
        try:
            record = read_json(path)
            check_format(record, path)
            return dict(record["scores"])
        except (ValueError, KeyError):
            raise InputError(f"{path} is damaged. Restore it, or remove it and evaluate that model again.") from None

    def replies(self) -> Iterator[dict[str, Any]]:
        """Yield each item's result with its question. A task that only scores choices or text has no `reply`."""
        prepared = read_json(self.store.folder(self.input("items").id) / "items.json")
        for name, score in self.scores.items():
            items = prepared[name]["items"] if self.tasks[task_of(name)].items_hold_prompts else []
            for place, result in enumerate(score["items"]):
                item = result if "question" in result or not items else items[place]
                prompt = item["prompt"][-1]["content"] if item.get("prompt") else item.get("question")
                asked = {"task": name, "prompt": prompt, "answer": item.get("answer", item.get("answers"))}
                yield asked | {"reply": None} | result

    def fetches(self, task: str, *places: str) -> list[str]:
        """Return the steps that fetch a task's files of these kinds. Their ids stand for what the files hold."""
        inputs, wanted = self.input("items").inputs.items(), [[place, task] for place in places]
        return [step for place, step in sorted(inputs) if place.split("/")[:2] in wanted]

    def conditions(self, name: str) -> dict[str, Any]:
        """Return what a task's score depends on, except the model, its prompt, and the items, which have ids."""
        task = self.tasks[name]
        found = {key: self.step.settings.get(key) for key in ("engine", "grader")}
        found |= {f"revision of {step.kind}": step.revision for step in (self.step, self.input("items"))}
        found |= task.dump(exclude=task.indirect_fields)
        for reward in task.graders:
            found |= {f"reward.{key}": value for key, value in reward.identity().items()}
        found["tools"] = [tool.identity() for tool in task.offered_tools]
        return found | {
            "reward's file or model": self.fetches(name, "reward"),
            "tools' files": self.fetches(name, "tool"),
        }

    def questions(self, score: str) -> list[Any]:
        """Return for each item a value that it shares with the same question in other scores."""
        name, *variants = score.split("@")
        items = independent_scores(self.scores[score]["items"])
        if not (data := self.fetches(name, "data", "task")):
            return list(items)
        # An id covers a row's tools, reward and examples, so the same question can have several.
        filters = [source.dump(include={"where"}) for source in self.tasks[name].data or []]
        rows = hash_json([data, filters, [each for each in variants if each not in ("thinking", "direct")]])
        return [(rows, place) for place in range(len(items))]


def check_conditions(evaluations: dict[str, Evaluation]) -> list[str]:
    """Return the tasks that all the evaluations have, and refuse any whose settings differ."""
    (first, ours), *others = evaluations.items()
    common = [task for task in ours.tasks if all(task in theirs.tasks for _, theirs in others)]
    if not common:
        own = "; ".join(f"{label} has {', '.join(each.tasks)}" for label, each in evaluations.items())
        raise InputError(f"The models have no task in common: {own}. Score them alike with --suite or --set.")
    for task in common:
        for other, theirs in others:
            one, two = ours.conditions(task), theirs.conditions(task)
            for key in (key for key in one | two if one.get(key) != two.get(key)):
                shown = [f"{each[key]!r:.80}" if each.get(key) is not None else "not set" for each in (one, two)]
                raise incomparable_error(task, f"{key} is {shown[0]} for {first}, and {shown[1]} for {other}")
    return common


def incomparable_error(task: str, cause: str) -> InputError:
    return InputError(f"The results of {task} cannot be compared: {cause}. Score them alike with --suite or --set.")


@dataclass(frozen=True)
class RunModel:
    """This is one of a run's models: a stage, the base, the export, a reference, or a checkpoint such as `sft@200`."""

    run: Run
    name: str
    made_by: Step
    evaluations: list[Evaluation]
    """The evaluation on the release's tasks comes first."""

    @property
    def folder(self) -> Path:
        return kept_model(self.run.store.folder(self.made_by.id), int(self.name.partition("@")[2] or 0))

    @property
    def made(self) -> bool:
        return self.made_by.id in self.run.store.finished(self.run.read_lock().steps)


def models_of(run: Run) -> dict[str, RunModel]:
    """Return a run's models in the recipe's order. A sweep's trials, which score validation items, are left out."""
    steps = run.read_lock().steps
    found = {}
    for step in steps:
        if step.kind == "eval" and step.name.endswith(".eval"):
            evaluation = Evaluation(run.store, steps, step)
            found[step.stage] = RunModel(run, step.stage, evaluation.input("model"), [evaluation])
    for step in (step for step in steps if step.kind == EXPORT):
        # The export is its stage's model, so that stage's scores are its own too.
        same = [each for name, each in found.items() if "@" not in name and each.made_by.id == step.inputs["model"]]
        own = [*filter(None, [found.get(EXPORT)]), *same[-1:]]
        found[EXPORT] = RunModel(run, EXPORT, step, [each.evaluations[0] for each in own])
    return found


def find_model(run: Run, name: str | None) -> RunModel:
    """Return the named model. The default is the export, or else the latest stage that is evaluated."""
    models = models_of(run)
    if name is None:
        order = [EXPORT, *reversed(run.read_lock().recipe["stages"]), BASE]
        for model in (models[each] for each in order if each in models):
            if model.made and any(each.finished for each in model.evaluations):
                return model
        raise InputError(f"The run '{run.name}' has evaluated no model yet. See `posttrain status {run.name}`.")
    if name in models:
        return models[name]
    stage, _, number = name.partition("@")
    if stage not in models or not re.fullmatch("[1-9][0-9]{0,9}", number):
        raise InputError(f"The run '{run.name}' has no model '{name}'. {suggest(name, models)}")
    kept = RunModel(run, name, models[stage].made_by, [])
    if run.read_lock().recipe["stages"].get(stage, {}).get("kind") not in STAGE_KINDS:
        raise InputError(f"In the run '{run.name}', {stage} does not train, so it has no checkpoint {number}.")
    if kept.made and int(number) not in (steps := kept_models(run.store.folder(kept.made_by.id))):
        others = ", ".join(f"{stage}@{step}" for step in sorted(steps))
        raise InputError(f"The run '{run.name}' has not kept {name}. It has {others}.")
    return kept


def choose_evaluations(models: dict[str, RunModel]) -> dict[str, Evaluation]:
    """Choose the release evaluations if every model has one, and otherwise prefers those on the gates' tasks."""
    done = {label: [each for each in model.evaluations if each.finished] for label, model in models.items()}
    if label := next((label for label, own in done.items() if not own), None):
        run = models[label].run.name
        raise InputError(f"{label} is not evaluated yet. `posttrain status {run}` shows how far its run is.")
    released = all(own[0].released for own in done.values())
    return {label: own[0 if released else -1] for label, own in done.items()}
