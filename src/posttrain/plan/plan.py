"""Build a checked plan, which holds a recipe's steps and says which of them a command asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from posttrain.plan.checkpoint_retention import check_checkpoints_kept
from posttrain.plan.checks import check_files_named, check_recipe, recipe_warnings
from posttrain.plan.expand import RecipeGraph
from posttrain.plan.graph import Repository, SourceResolver
from posttrain.plan.resources import dims_of
from posttrain.plan.reuse import Reuse, predict_reuse
from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.generate import GENERATE
from posttrain.recipe.schema import BASE, VALIDATION, Recipe
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.sizing.dims import ModelDims
from posttrain.store.kinds import kind_of
from posttrain.store.results import Store
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError, suggest


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    steps: list[Step]
    """These are all the recipe's steps, in running order."""
    wanted: list[Step]
    """These are the steps that `--until` selects."""
    rerun: set[str]
    """The steps with these ids are computed again, whatever is stored."""
    unresolved: set[Repository]
    warnings: list[str]
    pins: dict[str, str]
    mode: dict[str, Any]
    """It may hold `smoke` or `dev`, which keep results apart from those of ordinary runs."""
    store: Store

    @property
    def base(self) -> Step:
        return next(step for step in self.steps if step.name in ("base.fetch", "base.pretrain"))

    @property
    def dims(self) -> ModelDims | None:
        """Return the base model's dimensions, or None for an unknown model that is not fetched yet."""
        return dims_of(self.recipe.model, self.store.folder(self.base.id) / "model")

    @cached_property
    def reuse(self) -> Reuse:
        """Scan the store for results that can be reused. The answer is kept, since a scan is slow on Lustre."""
        done = self.store.finished(self.steps)
        kept = {step_id: done[step_id] for step_id in reusable_steps(self, set(done))}
        return predict_reuse(self.wanted, kept, self.rerun, Run(self.store, self.recipe.name))

    @property
    def pending(self) -> list[Step]:
        """List the wanted steps that a run would compute, or might."""
        certain = self.reuse.certain
        return [step for step in self.wanted if step.id not in certain]

    def refreshed(self) -> "Plan":
        """Return a copy that scans the store again, for use after the store may have changed."""
        return replace(self)


def make_plan(
    recipe: Recipe,
    workdir: Path,
    until: str | None = None,
    rerun: Sequence[str] = (),
    online: bool = False,
    mode: dict[str, Any] | None = None,
) -> Plan:
    """Plan a recipe. Offline, an unpinned Hub revision gets a placeholder key. `--rerun fetch` looks all up again."""
    check_files_named(recipe)
    resolver, mode = SourceResolver(workdir), mode or {}
    graph = RecipeGraph(recipe, resolver, mode)
    check_recipe(recipe)
    _rerun_ids(graph.steps, rerun)
    names = {step.name for step in _steps_until(graph.steps, recipe, until)}
    needed = {repository for name, repository in graph.repositories.items() if name in names}
    if online and (asking := needed if "fetch" in rerun else needed & resolver.unresolved):
        resolver.resolve(asking)
        graph = RecipeGraph(recipe, resolver, mode)
    steps = graph.steps
    wanted, again = [step for step in steps if step.name in names], _rerun_ids(steps, rerun)
    again -= {step.id for step in steps if step.name == "export.release-card" and step not in wanted}
    if not again <= {step.id for step in wanted}:
        raise InputError(f"--rerun names a step that --until {until} leaves out.")
    _refuse_altered([step for step in wanted if step.id not in again], Store(workdir))
    check_checkpoints_kept(_unaffected_steps(wanted, again), Store(workdir))
    pins = resolver.pins(set(graph.repositories.values()))
    warnings = [*recipe_warnings(recipe), *graph.fork_warnings()]
    return Plan(recipe, steps, wanted, again, needed & resolver.unresolved, warnings, pins, mode, Store(workdir))


def _unaffected_steps(steps: list[Step], again: set[str]) -> list[Step]:
    redone = set(again)
    for step in steps:
        redone |= {step.id} if redone & {*step.inputs.values()} else set()
    return [step for step in steps if step.id not in redone]


def _refuse_altered(steps: list[Step], store: Store) -> None:
    """Refuse to recompute an altered model unasked. It may have cost days, and the edit was someone's work."""
    for step in steps:
        if kind_of(step.kind).protected and (altered := store.altered_files(step.id)):
            raise InputError(
                f"{altered[0]} was changed or removed after {step.name} wrote it. "
                f"Restore it, or compute that step again with --rerun {stage_of_trial(step.stage)}."
            )


def _steps_until(steps: list[Step], recipe: Recipe, until: str | None) -> list[Step]:
    ends = {
        BASE: "base.eval",
        **{name: f"{name}.{GENERATE if name in recipe.generating else 'gate'}" for name in recipe.stages},
    }
    ends |= {"export": "export.card"} if recipe.exported else {}
    if until in (None, "eval"):
        return steps
    if until == "fetch":
        return [step for step in steps if step.fetches]
    if until not in ends:
        raise InputError(f"--until: the recipe has no stage '{until}'. {suggest(str(until), ['fetch', *ends, 'eval'])}")
    needed = _leading_to(steps, ends[until])
    if any(step.id in needed and step.stage == VALIDATION for step in steps):
        needed |= _leading_to(steps, f"{VALIDATION}.check")
    # No gate reads a checkpoint's scores, and they belong to their stage.
    return [step for step in steps if step.id in needed or ("@" in step.stage and {*step.inputs.values()} <= needed)]


def _leading_to(steps: list[Step], name: str) -> set[str]:
    needed = {step.id for step in steps if step.name == name}
    for step in reversed(steps):
        if step.id in needed:
            needed |= {*step.inputs.values(), *step.gates}
    return needed


def _rerun_ids(steps: list[Step], names: Sequence[str]) -> set[str]:
    """Return the ids that `--rerun` names. A stage means its training or merge in every trial, and `fetch` no step."""
    ids = {step.name: {step.id} for step in steps}
    for step in steps:
        for name in {step.stage, stage_of_trial(step.stage)} if step.kind in (*STAGE_KINDS, "merge", GENERATE) else []:
            ids.setdefault(name, set()).add(step.id)
    if "export" in ids:
        ids["export"] |= {step.id for step in steps if step.kind == "card"}
    ids[BASE] = ids.get("base.pretrain") or ids["base.fetch"]
    for name in names:
        if name not in ids and name != "fetch":
            raise InputError(f"--rerun: there is no stage or step '{name}'. {suggest(name, [*ids, 'fetch'])}")
    return {id for name in names for id in ids.get(name, [])}


def reusable_steps(plan: Plan, finished: set[str]) -> set[str]:
    """Return the ids of the finished steps that are not rerun and depend on no step that must run."""
    kept: set[str] = set()
    for step in plan.steps:
        if step.id in finished and step.id not in plan.rerun and kept.issuperset(step.inputs.values()):
            kept.add(step.id)
    return kept
