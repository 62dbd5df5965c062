"""Plan the steps that prepare a stage's data, train on it, and choose the best trial of a sweep."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from posttrain.plan.checkpoint_retention import checkpoints_to_keep
from posttrain.plan.evaluation import EvalPlan
from posttrain.plan.graph import Graph, non_defaults
from posttrain.plan.preparation import PREPARE_KEYS, DataPlan
from posttrain.recipe.merge import MergeOptions, is_external
from posttrain.recipe.paths import map_paths
from posttrain.recipe.rewards import FUNCTION
from posttrain.recipe.schema import BASE, Recipe
from posttrain.recipe.stages import CONTINUED, BaseStage, DataStage, Stage, read_stage
from posttrain.recipe.stages.base import FROZEN, FROZEN_ADAPTER
from posttrain.recipe.stages.options import VLLM_TUNING
from posttrain.rewards.user_code import paths_to_bind
from posttrain.store.kinds import kind_of
from posttrain.utils.errors import InputError

# These two sets of a stage's settings are in no key.
SPEED_KEYS = {"save_every", "micro_batch_tokens", "gradient_checkpointing", "offload_activations", "pack", "resources"}
MONITORING_KEYS = {
    *("evaluate_checkpoints", "checks", "report_to", "callback", "failed_rollouts", "health", "sample_groups"),
    "max_repeats",
}
# A key hashes what these settings refer to, not their spelling.
CONTENT_KEYS = {"data", "rewards", "tools", "decontaminate"}
GRAPH_KEYS = {"parent", "inherit", "sweep"}
NOT_IN_TRAINING_KEY = SPEED_KEYS | MONITORING_KEYS | PREPARE_KEYS | CONTENT_KEYS | GRAPH_KEYS | {"verl"}

Decay = dict[str, Any]
"""A decay holds the `stage` and `name` whose schedule a fork continues, and the updates `done` before the fork."""


def decays_of(recipe: Recipe, name: str) -> list[Decay]:
    """Return the decays that a fork continues, one for each trial of the stage whose schedule it follows."""
    done = 0
    while recipe.continues(name) and recipe.trained[name].schedule == CONTINUED:
        name, update = recipe.start(name)
        done += update or 0
    trials = [trial.stage for trial in recipe.trials_of(name).values()] if done else []
    decaying = [stage for stage in trials if isinstance(stage, Stage) and stage.schedule in ("linear", "cosine")]
    return [{"name": name, "stage": stage.dump(exclude_none=True), "done": done} for stage in decaying]


def check_decays(name: str, fork: Stage, decays: list[Decay], rows: int | None) -> None:
    """Refuse a fork that outlasts its decay. Without `rows`, only stages that give `steps` are checked."""
    for decay in decays if fork.schedule == CONTINUED else []:
        origin = read_stage(decay["stage"])
        if rows is None and not (origin.steps and fork.steps):
            continue
        left, updates = origin.update_count(rows or 0) - decay["done"], fork.update_count(rows or 0)
        if 0 <= left < updates:
            raise InputError(
                f"stages.{name}: the rate of {decay['name']} reaches 0 after {left} of the fork's {updates} updates. "
                "Take fewer, or give a `schedule`."
            )


class TrainingPlan(DataPlan):
    """This plans one training stage, whose trials share its prepared data."""

    def __init__(self, graph: Graph, name: str, stage: Stage, eval_plans: Sequence[EvalPlan]) -> None:
        self.keep = checkpoints_to_keep(graph.recipe, name).model_dump(exclude_defaults=True)
        # Every stage keeps the base's tokenizer, so data can be prepared before any training.
        super().__init__(graph, name, stage, eval_plans, graph.models[BASE])

    def _settings(self, stage: DataStage) -> dict[str, Any]:
        settings = super()._settings(stage)
        settings |= {"decays": decays} if (decays := decays_of(self.recipe, self.name)) else {}
        return settings | ({"keep": self.keep} if self.keep else {})

    def _origin(self) -> tuple[str, dict[str, int]]:
        """Return the model to load. A fork loads its origin's parent, which stays the reference, and then the state."""
        name = self.name
        while self.recipe.continues(name):
            name = self.recipe.parent(name)
        parent, update = self.recipe.start(name)
        return self.graph.models[parent], {"checkpoint": update} if update else {}

    def _add_once(self, label: str, kind: str, *arguments: Any) -> str:
        """Add a step, unless an earlier trial has added the same one."""
        steps, gate = self.graph.steps, self.graph.gates.get(self.recipe.parent(self.name))
        added = self.graph.add(f"{label}.{kind}", kind, *arguments, gate=gate)
        if label != self.name and any(step.id == added for step in steps[:-1]):
            steps.pop()
        return added

    def inputs(self, label: str, stage: Stage) -> dict[str, str]:
        """Add the steps that a trial's training depends on, and return its inputs."""
        model, start = self._origin()
        inputs = self.graph.model_inputs(model) | {"data": self.data} | self.reward_inputs
        settings = self._settings(stage) | start
        before = {kind: non_defaults(stage, include=keys) for kind, keys in stage.preliminary_steps.items()}
        if "sample" in before:
            identity = [before.pop("sample"), self.recipe.seed, *start.items()]
            pairs = self._add_once(label, "sample", settings | self._running("sample"), identity, inputs)
            inputs = self.graph.model_inputs(model) | {"data": pairs}
        if self.recipe.continues(self.name):
            inputs["fork"] = self.graph.models[self.recipe.parent(self.name)]
        for kind, own in before.items():
            identity = [own, self.recipe.seed, *self._start().items()]
            running = self._start() | self._running(kind)
            inputs[kind] = self._add_once(label, kind, settings | running, identity, {**inputs})
        for name, frozen in stage.frozen_models.items():
            if frozen and is_external(frozen):
                inputs[FROZEN + name] = self.graph.fetch_model(f"{label}.fetch-{name}", frozen, linked=False)
            elif frozen:
                places = {"model": FROZEN + name, "adapter": FROZEN_ADAPTER + name}
                inputs |= {places[part]: id for part, id in self.graph.model_inputs(self.graph.models[frozen]).items()}
        return inputs

    def _running(self, kind: str) -> dict[str, Any]:
        return self.inference_settings() if kind_of(kind).gpus == "replicated" else {}

    def _start(self) -> dict[str, Any]:
        fork = {"fork": self.recipe.start(self.name)[1]} if self.recipe.continues(self.name) else {}
        return self._origin()[1] | fork

    def make(self, label: str, stage: Stage, inputs: dict[str, str]) -> str:
        learning = non_defaults(stage, exclude=NOT_IN_TRAINING_KEY)
        # A frozen model is in the key by its content, as an input, so moving its folder trains nothing again.
        frozen = stage.frozen_models.values()
        learning = map_paths(learning, type(stage), lambda path, mark: None if path in frozen else path)
        if stage.rollouts and (options := non_defaults(stage.rollouts.verl, exclude=VLLM_TUNING)):
            learning["verl"] = options
        callback = [found["path"]] if (found := FUNCTION.fullmatch(stage.callback or "")) else []
        if callback and not Path(callback[0]).is_file():
            raise InputError(f"stages.{self.name}.callback: the file {callback[0]} does not exist.")
        identity, settings = [learning, self.recipe.seed, *self._start().items()], self._settings(stage) | self._start()
        gate = self.graph.gates.get(self.recipe.parent(self.name))
        reads = callback + [path for file in callback for path in paths_to_bind(Path(file))] + self.prefixes.reads
        rest = {"gate": gate, "more_gates": [self.graph.gates[each] for each in frozen if each in self.graph.gates]}
        return self.graph.add(f"{label}.train", stage.kind, settings, identity, inputs, reads=reads, **rest)


def _check_sweep(name: str, stage: BaseStage, has_tasks: bool) -> None:
    training = stage if isinstance(stage, Stage) else None
    for key in stage.sweep:
        root = key.partition(".")[0]
        routed = root == "teacher" and training and len(training.teachers) > 1
        if (root in PREPARE_KEYS | CONTENT_KEYS or routed) if training else root not in MergeOptions.model_fields:
            raise InputError(f"stages.{name}.sweep: trials share their inputs, so {key} cannot be swept. Use stages.")
        if not has_tasks and (not training or (root in training.metric_keys and not key.startswith("trl.adam"))):
            why = f"{key} changes what its own validation measures" if training else "a merge has no rows of its own"
            raise InputError(f"stages.{name}.sweep needs tasks under eval.validation to choose by, since {why}.")


def add_sweep(graph: Graph, name: str, plan: EvalPlan | None, make: Callable[[str], str]) -> str:
    """Add a sweep's trials and its `choose` step. `make` adds one trial and returns the step with its model."""
    stage, inputs, tried = graph.recipe.stages[name], dict[str, str](), dict[str, Any]()
    _check_sweep(name, stage, plan is not None)
    _ = plan and plan.opponents  # Add their steps now, so that they belong to no trial's branch.
    for label, (values, _) in graph.recipe.trials_of(name).items():
        with graph.branch(label):
            model = make(label)
            if model in inputs.values() and "smoke" not in graph.mode:
                raise InputError(f"stages.{name}.sweep: {values} gives the same result as an earlier trial.")
            inputs[f"trial/{len(tried)}"] = model
            if plan:
                inputs[f"scores/{len(tried)}"] = plan.score(label, model)
        tried[label] = values
    identity = {"by": None if plan else graph.recipe.trained[name].chosen_by}
    trials = [{"name": label, "values": values} for label, values in tried.items()]
    return graph.add(f"{name}.choose", "choose", identity | {"trials": trials}, identity, inputs)
