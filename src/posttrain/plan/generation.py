"""Plan the steps of a stage that makes data."""

from collections.abc import Sequence

from posttrain.plan.evaluation import EvalPlan
from posttrain.plan.graph import Graph, non_defaults
from posttrain.plan.preparation import PREPARE_KEYS, DataPlan
from posttrain.recipe.generate import GENERATE, Generate
from posttrain.recipe.schema import BASE

# The models and the data are in the key as inputs, and the others change no row.
NOT_IN_KEY = PREPARE_KEYS | {
    "data",
    "rewards",
    "decontaminate",
    "model",
    "parent",
    "min_kept",
    "save_every",
    "resources",
}


class GenerationPlan(DataPlan):
    def __init__(self, graph: Graph, name: str, stage: Generate, eval_plans: Sequence[EvalPlan]) -> None:
        self.stage = stage
        self.fetched = stage.model and graph.fetch_model(f"{name}.fetch-model", stage.model, linked=False)
        """This is the step that holds the model, if that is not one of the recipe's own."""
        super().__init__(graph, name, stage, eval_plans, self.fetched or graph.models[BASE])

    def make(self) -> str:
        graph, stage, (parent, update) = self.graph, self.stage, self.recipe.start(self.name)
        model = {"model": self.fetched} if self.fetched else graph.model_inputs(graph.models[parent])
        loading: dict[str, object] = {"checkpoint": update} if update else {}
        loading |= {"quantize": self.recipe.quantize} if self.recipe.quantize else {}
        settings = self._settings(stage) | loading | self.inference_settings()
        settings |= {"resources": stage.resources.dump(exclude_none=True)} if stage.resources else {}
        identity = [non_defaults(stage, exclude=NOT_IN_KEY), self.recipe.seed, loading]
        inputs, gate = (
            model | {"data": self.data} | self.reward_inputs,
            None if self.fetched else graph.gates.get(parent),
        )
        return graph.add(f"{self.name}.{GENERATE}", GENERATE, settings, identity, inputs, gate=gate)
