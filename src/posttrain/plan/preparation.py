"""Plan the steps that fetch and prepare a stage's data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.plan.evaluation import EvalPlan
from posttrain.plan.graph import Graph, non_defaults, row_selection
from posttrain.recipe.stages import DataStage
from posttrain.utils.files import hash_json

# These are in the key of `prepare`, and reach the key of training through it.
PREPARE_KEYS = {
    *("kind", "max_length", "max_too_long", "max_dropped", "max_removed", "deduplicate", "validation"),
    *("max_new_tokens", "thinking", "demonstrations", "replies", "write"),
}
# These keys of a source decide which questions an evaluation set holds.
QUESTION_KEYS = {"sheet", "encoding", "columns", "where"}


def prepare_identity(stage: DataStage, seed: int, readings: list[Any]) -> list[Any]:
    """Return the settings in a `prepare` step's key. Training reads some too, and is keyed by them through it."""
    rewards = [reward.identity() for reward in stage.graders]
    own = [non_defaults(stage, include=PREPARE_KEYS), row_selection(stage.data), seed]
    # Only the routes to the teachers count here, so another model in a teacher's place prepares nothing again.
    routes = [[each.name, non_defaults(each, include={"where"})] for each in stage.teachers]
    named = [[each.label for each in stage.teachers]] if any(source.teacher for source in stage.data) else []
    return [*own, rewards, readings, *routes, *named, *(tool.identity() for tool in stage.offered_tools)]


class DataPlan:
    """This plans the preparation of one stage's data, for the tokenizer of the step `model`."""

    def __init__(self, graph: Graph, name: str, stage: DataStage, eval_plans: Sequence[EvalPlan], model: str) -> None:
        self.graph, self.recipe, self.name, self.eval_plans = graph, graph.recipe, name, eval_plans
        self.sources: dict[str, str] = {}
        self.reward_inputs: dict[str, str] = {}  # These hold the files of tools too.
        self.prefixes = graph.prefixes(stage.data)
        self.data = self._prepare(stage, model)

    def _settings(self, stage: DataStage) -> dict[str, Any]:
        return {"stage": stage.dump(exclude_none=True), "seed": self.recipe.seed} | self.prefixes.settings

    def _eval_sets(self, stage: DataStage) -> list[tuple[str, Any, dict[str, Any]]]:
        """Return the fetch step, identity and `prepare` entry of each evaluation set to keep out of a stage.

        Whole sets count, so that a task's name, limit or other settings can change without training again.
        """
        found: dict[str, tuple[str, Any, dict[str, Any]]] = {}
        for name, step, source in (each for plan in self.eval_plans for each in plan.questions()):
            if name in stage.decontaminate if isinstance(stage.decontaminate, list) else stage.decontaminate:
                reading = non_defaults(source, include=QUESTION_KEYS) if source else {}
                entry = {"task": name, "source": source and source.dump(exclude_none=True, exclude={"every"})}
                found.setdefault(hash_json([step, reading]), (step, reading, entry))
        return [found[key] for key in sorted(found)]

    def _prepare(self, stage: DataStage, model: str) -> str:
        graph, name, tools = self.graph, self.name, stage.offered_tools
        self.sources = {f"data/{i}": graph.fetch(f"{name}.fetch-{i}", source) for i, source in enumerate(stage.data)}
        inputs = {"model": model} | self.sources
        for i, source in enumerate(stage.data):
            if isinstance(source.held_out, str):
                inputs[f"held_out/{i}"] = graph.fetch_file(f"{name}.fetch-held-out-{i}", Path(source.held_out))
        self.reward_inputs = graph.fetch_rewards(name, dict(enumerate(stage.graders)))
        self.reward_inputs |= graph.fetch_tools(name, tools, list(zip(stage.data, self.sources.values(), strict=True)))
        eval_sets = {f"unseen/{i}": found for i, found in enumerate(self._eval_sets(stage))}
        inputs |= self.reward_inputs | {place: step for place, (step, _, _) in eval_sets.items()}
        readings = [reading for _, reading, _ in eval_sets.values()]
        identity = [*prepare_identity(stage, self.recipe.seed, readings), *self.prefixes.identity]
        settings = self._settings(stage) | {"unseen": {place: entry for place, (_, _, entry) in eval_sets.items()}}
        settings |= {"smoke": True} if "smoke" in graph.mode else {}
        settings |= {"must_validate": True} if stage.sweep and not self.recipe.eval.validation else {}
        return graph.add(f"{name}.prepare", "prepare", settings, identity, inputs, reads=self.prefixes.reads)

    def inference_settings(self) -> dict[str, Any]:
        """Return the settings of a step that runs copies of a model, as evaluation does."""
        # The engine is in no key: another image must not discard this stage and all that follow it.
        settings, smoke = self.recipe.eval, "smoke" in self.graph.mode
        running = {"batch_tokens": settings.batch_tokens, "resources": settings.resources.dump(exclude_none=True)}
        return running | {"engine": settings.engine or "transformers", "smoke": smoke}
