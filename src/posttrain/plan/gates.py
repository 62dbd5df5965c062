"""Plan each stage's gate: whom it compares with, by which rules, and the models that a second look may need."""

from typing import Any

from posttrain.plan.evaluation import SecondLookPlan
from posttrain.recipe.schema import BASE, Recipe
from posttrain.recipe.tasks import FIRST, Task


def gate_rules(recipe: Recipe, name: str) -> dict[str, Any]:
    tasks, general = recipe.eval.tasks.items(), recipe.gates.tolerance
    tolerances = {
        task: spec.default_tolerance(general) if spec.tolerance is None else spec.tolerance for task, spec in tasks
    }
    return {
        "name": name,
        "parent": recipe.parent(name),
        "parents": recipe.uses(name),
        "ancestry": recipe.ancestry(name),
        "gates": recipe.gates.dump(),
        "comparisons": sum(len({*recipe.uses(stage), BASE}) for stage in recipe.modelling),
        "tolerances": {task: tolerance for task, tolerance in tolerances.items() if tolerance != general},
        "floors": {task: spec.min for task, spec in tasks if spec.min is not None and _has_floor(recipe, name, spec)},
        "since": {task: _baseline(recipe, name, spec.since) for task, spec in tasks if spec.since},
    }


def _baseline(recipe: Recipe, name: str, since: str) -> str | None:
    """Return the first stage that leads to this one and is not written before `since`, even on another branch."""
    order = list(recipe.stages)
    gated = order if since == FIRST else order[order.index(since) :]
    return next((stage for stage in recipe.ancestry(name) if stage in gated), None)


def _has_floor(recipe: Recipe, name: str, task: Task) -> bool:
    """Spare a branch that was never taught the skill, since a later merge may bring it in, unless it is exported."""
    return task.since in (None, FIRST, *recipe.ancestry(name)) or name == recipe.exported


class GatePlan:
    def __init__(self, second: SecondLookPlan) -> None:
        self.second, self.graph, self.recipe = second, second.graph, second.graph.recipe
        self.inputs = second.gate_inputs()

    def add(self, name: str, evals: dict[str, str]) -> str:
        """Add the gate after a stage. `evals` names the evaluation of each model so far."""
        graph, second, rules = self.graph, self.second, gate_rules(self.recipe, name)
        inputs = self.inputs | second.opponents | {f"eval/{stage}": evals[stage] for stage in rules["ancestry"]}
        inputs |= {f"gate/{stage}": graph.gates[stage] for stage in rules["parents"] if stage != BASE}
        for stage in rules["ancestry"] if second.tasks else []:
            inputs |= {f"{kind}/{stage}": step for kind, step in graph.model_inputs(graph.models[stage]).items()}
        if (trained := self.recipe.trained.get(name)) and trained.checks:
            rules["checks"], inputs["train"] = trained.checks, graph.models[name]
        settings = rules | second.scoring_settings | {"tasks": second.task_settings}
        settings |= {"smoke": True} if "smoke" in graph.mode and rules["parent"] == BASE else {}
        more = {"gate": graph.gates.get(rules["parent"]), "reads": second.prefixes.reads}
        return graph.add(f"{name}.gate", "gate", settings, rules | second.scoring_identity, inputs, **more)
