"""Find stored results that a step can adopt although its key has changed, and explain why a step runs again.

A key hashes its inputs' keys, so a new evaluation set or a corrected `prepare` changes all later keys. If `prepare`
then writes the same rows, its result takes the earlier one's origin and digest. Each later step then has the same
origin and input digests as before, and adopts its earlier result.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from posttrain.plan.checkpoint_retention import missing_checkpoint
from posttrain.plan.preparation import prepare_identity
from posttrain.recipe.generate import read_data_stage
from posttrain.store import coordination
from posttrain.store.kinds import kind_of
from posttrain.store.results import Manifest, Store, WorkFolder, digests_of, origin_of
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.files import list_folder

Inputs = Mapping[str, Manifest]


class ResultMatcher:
    def __init__(self, run: Run) -> None:
        self.run, self.store = run, run.store
        self._manifests = cache(run.store.manifests_of)

    def preparations(self, step: Step, inputs: Inputs) -> list[Manifest]:
        """Return the stored results that a `prepare` step may reproduce, the likeliest first.

        They differ from it only in their revision or evaluation sets. Equal rows would not be enough, since training is
        keyed by its rewards and lengths through this step.
        """
        if step.kind != "prepare" or step.keyed_by is None:
            return []
        digests, wanted = digests_of(inputs), _stored_prepare_identity(step.settings)
        similar = [
            manifest
            for manifest in self._manifests(step.kind)
            if _without_eval_sets(manifest.inputs) == _without_eval_sets(digests)
            and manifest.environment.get("dev", False) == ("dev" in step.keyed_by)
            and _stored_prepare_identity(manifest.settings) == wanted
        ]

        def likelihood(each: Manifest) -> tuple[Any, ...]:
            return each.id == step.id, each.id in self._own, each.inputs == digests, _started(each)

        return sorted(similar, key=likelihood, reverse=True)

    def earlier(self, step: Step, inputs: Inputs) -> list[Manifest]:
        """Return earlier results that the new one may equal, as when a sweep picks the same trial again."""
        if step.kind == "choose" and step.keyed_by:
            return self._manifests(step.kind)
        return self.preparations(step, inputs)

    def result(self, step: Step, inputs: Inputs) -> Manifest | None:
        """Return a finished result that the step can adopt, or None."""
        if not self._may_adopt(step, inputs):
            return None
        origin, digests = origin_of(step, inputs), digests_of(inputs)
        equal = [
            manifest
            for manifest in self._manifests(step.kind)
            if (manifest.origin, manifest.inputs) == (origin, digests)
            and self.store.manifest(manifest.id)
            and not missing_checkpoint(step, self.store, manifest.id)
        ]
        return max(equal, key=lambda each: (each.id == step.id, each.id in self._own, _started(each)), default=None)

    def work(self, step: Step, inputs: Inputs) -> WorkFolder | None:
        """Return unfinished work that the step can resume, unless it has begun its own."""
        origin, digests = origin_of(step, inputs), digests_of(inputs)
        if not self._may_adopt(step, inputs) or self.store.work(step.id).read_note("inputs") == digests:
            return None
        equal = [
            work
            for work in self.store.works_of(step.kind)
            if (work.origin, work.read_note("inputs")) == (origin, digests)
            and list_folder(work.scratch)
            and not coordination.is_held(self.store.lock(work.folder.name))
            and not missing_checkpoint(step, self.store, work.folder.name)
        ]
        return max(equal, key=lambda work: work.scratch.stat().st_mtime, default=None)

    def _may_adopt(self, step: Step, inputs: Inputs) -> bool:
        follows = bool(inputs) and inputs.keys() == step.inputs.keys() and step.keyed_by is not None
        return follows and kind_of(step.kind).adopts and not self.store.work(step.id).is_rerun

    @cached_property
    def _own(self) -> set[str]:
        """Return the ids of this run's earlier results, which are preferred among equal ones."""
        steps = self.run.locked_steps()
        return {step.id for step in steps} | self.run.earlier_results() if steps else set()


def _started(manifest: Manifest) -> str:
    return str(manifest.environment.get("started", ""))


def _without_eval_sets(digests: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in digests.items() if not name.startswith("unseen/")}


def _stored_prepare_identity(settings: dict[str, Any]) -> Any:
    try:
        stage = read_data_stage(settings["stage"])
    except (KeyError, ValueError):  # Another version wrote settings that this one does not have.
        return None
    digests = dict(settings.get("prefixes", []))
    prefixes = [digests.get(source.prefixes) for source in stage.data]
    return prepare_identity(stage, settings["seed"], []), prefixes, settings.get("smoke")


@dataclass(frozen=True)
class Reuse:
    """This says, by step id, which steps need no computing, now or if their rows stay the same."""

    finished: set[str]
    equal: dict[str, Manifest] = field(default_factory=dict)
    """These results can be adopted now."""
    unless_changed: dict[str, list[str]] = field(default_factory=dict)
    """Each of these steps is reused if the named `prepare` steps give the same rows."""
    resumed: set[str] = field(default_factory=set)
    """These steps resume unfinished work under another key, if their rows are the same."""

    @property
    def certain(self) -> set[str]:
        return self.finished | self.equal.keys()

    def action(self, step: Step) -> str:
        if step.id in self.certain:
            return "reuse"
        if step.id in self.unless_changed:
            return "reuse if same rows"
        return "resume if same rows" if step.id in self.resumed else "run"


def predict_reuse(steps: list[Step], finished: dict[str, Manifest], rerun: set[str], run: Run) -> Reuse:
    """Follow the plan as if each pending `prepare` gave the rows of its likeliest earlier result."""
    reuse, stored, expected = Reuse(set(finished)), ResultMatcher(run), dict(finished)
    waits_for: dict[str, set[str]] = {}
    for step in steps:
        if step.id in expected or step.id in rerun:
            continue
        inputs = {name: expected[step_id] for name, step_id in step.inputs.items() if step_id in expected}
        if earlier := stored.preparations(step, inputs):
            expected[step.id], waits_for[step.id] = earlier[0], {step.name}
        elif (equal := stored.result(step, inputs)) and not coordination.is_held(run.store.lock(step.id)):
            expected[step.id] = equal
            waits_for[step.id] = {name for step_id in step.inputs.values() for name in waits_for.get(step_id, [])}
            if waits_for[step.id]:
                reuse.unless_changed[step.id] = sorted(waits_for[step.id])
            else:
                reuse.equal[step.id] = equal
        elif stored.work(step, inputs):
            reuse.resumed.add(step.id)
    return reuse


INPUT_CORRECTED = "what they are made from is corrected"


def recompute_reasons(steps: list[Step], reuse: Reuse, run: Run) -> dict[str, str]:
    """Return, by step id, why a raised revision makes a stored step run again.

    The earlier step is found by its key, or else in the run's lock, since an upgrade may change a shipped recipe too.
    """
    former: dict[str, str] = {}
    reasons: dict[str, str] = {}
    locked = {step.name: step for step in run.locked_steps() if _is_stored(run.store, step.id)}
    for step in steps:
        inputs = {name: former.get(step_id, step_id) for name, step_id in step.inputs.items()}
        ids = (step.id_with(inputs, revision) for revision in range(1, step.revision + 1))
        former[step.id] = next((each for each in ids if _is_stored(run.store, each)), step.id)
        if former[step.id] != step.id:
            revised = former[step.id] != step.id_with(inputs)
            follows = not revised
        elif (old := locked.get(step.name)) and old.kind == step.kind:
            revised = old.revision < step.revision
            follows = step.id_with(old.inputs) == old.id and not reasons.keys().isdisjoint(step.inputs.values())
        else:
            continue
        if (revised or follows) and reuse.action(step) == "run":
            correction = kind_of(step.kind).correction or f"'{step.kind}' was computed wrongly"
            reasons[step.id] = correction if revised else INPUT_CORRECTED
    return reasons


def _is_stored(store: Store, step_id: str) -> bool:
    return store.folder(step_id).is_dir() or store.work(step_id).scratch.is_dir()


def reuse_lines(steps: list[Step], reuse: Reuse, corrected: dict[str, str], on_slurm: bool) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for step in steps:
        if reason := corrected.get(step.id):
            groups[f"Computed again after a correction, since {reason}"].append(step.name)
    for step in steps:
        if prepared := reuse.unless_changed.get(step.id):
            groups[f"Reused unless the rows of {' or '.join(prepared)} change"].append(step.name)
    lines = [f"{heading}: {', '.join(names)}." for heading, names in groups.items()]
    if on_slurm and reuse.unless_changed:
        lines.append("Those ask for no GPU. If their rows do change, the run stops, and running again submits them.")
    return lines
