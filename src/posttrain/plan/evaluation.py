"""Plan the steps that evaluate models on one group of tasks: those of the gates, the release or the sweeps."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from posttrain.plan.graph import Graph, non_defaults, row_selection
from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.schema import BASE, VALIDATION
from posttrain.recipe.source import Source
from posttrain.recipe.tasks import GATING, SECOND_LOOK, Task, first_look_name, set_name

GRADER = "lm-eval 0.4.13"


def _identity(task: Task) -> list[Any]:
    own = non_defaults(task, exclude=task.indirect_fields)
    # An evaluation stores a time-out as a missing score, so a longer time-out must change the key.
    rewards = [[reward.identity(), reward.kind == "judge" or float(reward.timeout)] for reward in task.graders]
    rows = row_selection([source for sources in task.sources.values() for source in sources])
    revision = [{"revision": task.revision}] if task.revision > 1 else []
    return [own, rows, *rewards, *(tool.identity() for tool in task.offered_tools), *revision]


class EvalPlan:
    kind, prepare_name = "prepare_eval", "prepare"

    def __init__(self, graph: Graph, group: str, tasks: dict[str, Task], base: str) -> None:
        self.graph, self.group, self.tasks, self.base = graph, group, tasks, base
        self.settings = graph.recipe.eval
        self.engine = self.settings.engine or "transformers"
        self.sets = {name: self._fetch_questions(name, task) for name, task in tasks.items()}
        """This maps each task to the inputs that hold its questions."""
        self.prefixes = graph.prefixes(source for task in tasks.values() for source in task.data or [])
        self.quantize = {"quantize": graph.recipe.quantize} if graph.recipe.quantize else {}
        self.inputs: dict[str, str] = {}
        """Every evaluation on these tasks has these inputs."""

    def _fetch_questions(self, name: str, task: Task) -> dict[str, str]:
        graph, step = self.graph, f"{self.group}.fetch-{name}"
        if task.lm_eval_download:
            wanted = {"task": task.lm_eval_download}
            return {f"task/{name}": graph.add(step, "fetch_task", wanted, [wanted, GRADER], {})}
        return {f"data/{name}/{i}": graph.fetch(f"{step}-{i}", source) for i, source in enumerate(task.data or [])}

    def questions(self) -> Iterator[tuple[str, str, Source | None]]:
        """Yield the task, fetch step and source of each set that training must not see. lm-eval's have no source."""
        for name, task in self.tasks.items():
            steps = self.sets[name].values() if task.decontaminate else []
            sources = zip(steps, [*(task.data or []), None], strict=False)
            yield from ((first_look_name(name), step, source) for step, source in sources)

    def prepare(self, more_inputs: dict[str, str] | None = None) -> None:
        graph, group, tasks = self.graph, self.group, self.tasks.items()
        sets = {place: step for inputs in self.sets.values() for place, step in inputs.items()}
        self.inputs = graph.fetch_rewards(group, {name: reward for name, task in tasks for reward in task.graders})
        self.inputs |= {place: step for place, step in sets.items() if place.startswith("task/")}
        for name, task in tasks:
            data = list(zip(task.data or [], self.sets[name].values(), strict=False))
            self.inputs |= graph.fetch_tools(group, task.offered_tools, data, name)
            for field in (field for field in task.sources if field != "data"):
                for i, source in enumerate(task.sources[field]):
                    sets[f"{field}/{name}/{i}"] = graph.fetch(f"{group}.fetch-{field}-{name}-{i}", source)
        settings = {"tasks": self.task_settings}
        identity, inputs = {name: _identity(task) for name, task in tasks}, {"model": self.base} | sets | self.inputs
        identity |= {"@prefixes": self.prefixes.identity} if self.prefixes.identity else {}
        settings |= self.prefixes.settings
        step, inputs = f"{group}.{self.prepare_name}", inputs | (more_inputs or {})
        self.inputs["items"] = graph.add(step, self.kind, settings, identity, inputs, reads=self.prefixes.reads)

    @property
    def task_settings(self) -> dict[str, Any]:
        return {name: task.dump(exclude_none=True, exclude=GATING | SECOND_LOOK) for name, task in self.tasks.items()}

    @cached_property
    def opponents(self) -> dict[str, str]:
        """Return the inputs that hold the opponents' replies for `win_rate` tasks. The first use adds their steps."""
        found = {}
        for name, task in self.tasks.items():
            if task.opponent:
                model, named = self.base, self.settings.references.get(task.opponent, task.opponent)
                if task.opponent != BASE:
                    model = self.graph.fetch_model(f"{self.group}.fetch-opponent-{name}", named, linked=False)
                identity = {"engine": self.engine, "task": name} | self.quantize
                own = self.graph.model_inputs(model) if task.opponent == BASE else {"model": model}
                inputs = own | {"items": self.inputs["items"]}
                step, settings = f"{self.group}.replies-{name}", identity | self.run_settings
                found[f"opponent/{name}"] = self.graph.add(step, "replies", settings, identity, inputs)
        return found

    @property
    def run_settings(self) -> dict[str, Any]:
        """Return the settings for running a model, which are in no key."""
        resources = self.settings.resources.dump(exclude_none=True)
        return {"batch_tokens": self.settings.batch_tokens, "resources": resources}

    @property
    def scoring_identity(self) -> dict[str, Any]:
        return {"engine": self.engine, "grader": GRADER} | self.quantize

    @property
    def scoring_settings(self) -> dict[str, Any]:
        # The addresses and limits of judges and tools need not be in a key, so the stored items may hold older ones.
        rewards = {task: reward.dump(exclude_none=True) for task, spec in self.tasks.items() for reward in spec.graders}
        tools = {
            name: [each.dump(exclude_none=True) for each in task.offered_tools] for name, task in self.tasks.items()
        }
        latest = {"rewards": rewards, "tools": {name: own for name, own in tools.items() if own}}
        return self.scoring_identity | self.run_settings | latest | self.prefixes.settings

    def score(self, name: str, model: str, checkpoint: int = 0) -> str:
        way = self.settings.base_prompt if self._is_untrained(stage_of_trial(name)) else "chat"
        identity = self.scoring_identity | {"prompts": ["plain", "chat"] if way == "best" else [way]}
        identity |= {"checkpoint": checkpoint} if checkpoint else {}
        settings = identity | self.scoring_settings | {"name": name}
        settings["to_train"] = name == BASE and bool(self.graph.recipe.trained)
        label = f"{name}@{checkpoint}" if checkpoint else name
        step = f"{label}.{'validate' if self.group == VALIDATION else 'eval'}"
        own = {"model": model} if name in self.settings.references else self.graph.model_inputs(model)
        inputs = self.inputs | self.opponents | own
        return self.graph.add(step, "eval", settings, identity, inputs, reads=self.prefixes.reads)

    def _is_untrained(self, name: str) -> bool:
        """Return whether no stage trained this model. A merge of external checkpoints may not know chat either."""
        recipe = self.graph.recipe
        name = (recipe.exported or name) if name == "export" else name
        return name in (BASE, *recipe.stages) and recipe.trained.keys().isdisjoint(recipe.ancestry(name))


class SecondLookPlan(EvalPlan):
    """This plans the further sets of the gated tasks. The gates score them, and only where they are in doubt."""

    kind, prepare_name = "prepare_second", "prepare-second"

    def __init__(self, first: EvalPlan) -> None:
        named = first.tasks.items()
        sets = {set_name(name, own): each for name, task in named for own, each in task.second_sets.items()}
        with first.graph.without_repeats():
            super().__init__(first.graph, first.group, sets, first.base)
        self.first = first

    def gate_inputs(self) -> dict[str, str]:
        """Add the steps that prepare the sets, and return the inputs that every gate has."""
        first = {"first": self.first.inputs["items"]}
        if not self.tasks:
            return first
        with self.graph.without_repeats():
            self.prepare(first)
        return first | self.inputs
