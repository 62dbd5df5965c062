"""A recipe's stages as steps, in an order that finds bad data before any training."""

import os
from pathlib import Path
from typing import Any

from posttrain.data import toy
from posttrain.data.locate import ending, find_files
from posttrain.errors import InputError
from posttrain.files import hash_json
from posttrain.model.folder import model_files
from posttrain.plan.sources import Identities, Repository, model_repository
from posttrain.recipe.common import Settings
from posttrain.recipe.evaluation import AnswersTask, StockTask, StopTask, Task
from posttrain.recipe.rewards import FUNCTION, Function, Judge, Reward
from posttrain.recipe.rl import VLLM_TUNING
from posttrain.recipe.schema import BASE, Recipe, TinyBase
from posttrain.recipe.source import Source
from posttrain.recipe.stages import Dpo, Grpo, Stage
from posttrain.store.spec import REVISIONS, Step

# Which of a stage's settings each of its steps is keyed by. Training is keyed by all but the first two sets.
SPEED_ONLY = {"save_every", "micro_batch_tokens", "gradient_checkpointing", "offload_activations", "pack", "resources"}
WATCHING = {"evaluate_checkpoints", "checks", "report_to", "callback", "failed_rollouts", "health", "sample_groups"}
PREPARING = {
    *("kind", "max_length", "max_too_long", "max_dropped", "max_removed", "deduplicate", "validation"),
    *("max_new_tokens", "thinking"),
}
# These reach the key of `prepare` by what they stand for.
NAMING = {"data", "rewards", "decontaminate"}
ORDERING = {"batch_size", "steps", "epochs"}
GRADING = {"engine": "transformers", "grader": "lm-eval 0.4.13"}


def _chosen(settings: Settings, **fields: set[str]) -> dict[str, Any]:
    return settings.dump(exclude_defaults=True, **fields)


def _selection(sources: list[Source] | None) -> list[dict[str, Any]]:
    """How rows are taken from each source. What the source holds is in the key of its fetch."""
    keys = {"columns", "language", "where", "limit", "weight"}
    return [
        _chosen(source, include=keys | ({"held_out"} if isinstance(source.held_out, list) else set()))
        for source in sources or []
    ]


def _rewards(owner: Stage | Task) -> list[Reward]:
    return owner.rewards if isinstance(owner, Grpo) else [owner.reward] if isinstance(owner, AnswersTask) else []


class Expansion:
    def __init__(self, recipe: Recipe, identities: Identities, mode: dict[str, Any]) -> None:
        self.recipe, self.identities, self.mode = recipe, identities, mode
        self.steps: list[Step] = []
        self.repositories: dict[str, Repository] = {}
        """By step name, for the steps that read from the Hub."""
        self.models = {BASE: self._base()}
        self.gates: dict[str, str] = {}
        self.functions: dict[str, dict[str, str]] = {}
        """For each stage, the inputs that hold its reward functions."""

        self.groups = {"eval": recipe.eval.tasks, "release": recipe.eval.release}
        self.sets = {group: {name: self._set(group, name) for name in tasks} for group, tasks in self.groups.items()}
        """For each task, the inputs that hold its questions."""
        prepared = {name: self._prepare(name) for name in recipe.stages}
        self.items = self._items("eval")
        release = self._items("release") if recipe.eval.release else None
        prompts: list[str] = ["plain", "chat"] if recipe.eval.base_prompt == "best" else [recipe.eval.base_prompt]
        self.evals = {BASE: self._eval(BASE, self.items, prompts)}
        for name in recipe.stages:
            self.models[name] = self._train(name, prepared[name])
            self.evals[name] = self._eval(name, self.items, ["chat"])
            for number in recipe.stages[name].evaluated_steps:
                self._eval(name, self.items, ["chat"], number)
            self.gates[name] = self._gate(name)
        self.models["export"] = self._export(list(recipe.stages)[-1])
        if release:
            self._eval("export", release, ["chat"])
        self.steps.sort(key=lambda step: not step.fetches)

    def _add(
        self, name: str, kind: str, settings: dict[str, Any], identity: Any, inputs: dict[str, str], **rest: Any
    ) -> str:
        revision = REVISIONS[kind]
        mode = {} if kind.startswith("fetch_") else self.mode
        key = hash_json({"kind": kind, "revision": revision, "identity": identity, "inputs": inputs} | mode)
        stage = name.partition(".")[0]
        step = Step(
            name=name, stage=stage, kind=kind, revision=revision, key=key, settings=settings, inputs=inputs, **rest
        )
        self.steps.append(step)
        return step.id

    def _from_hub(self, name: str, kind: str, repository: Repository, **more: Any) -> str:
        self.repositories[name] = repository
        settings = {"hub": repository[1], "revision": self.identities.revision(repository), **more}
        return self._add(name, kind, settings, settings, {})

    def _base(self) -> str:
        model = self.recipe.model
        if isinstance(model, TinyBase):
            settings = {"steps": model.steps, "seed": self.recipe.seed, "tasks": toy.REVISION}
            return self._add("base.pretrain", "tiny_base", settings, settings, {})
        return self._fetch_model("base.fetch", model)

    def _fetch_model(self, step: str, model: str) -> str:
        if repository := model_repository(model):
            return self._from_hub(step, "fetch_model", repository)
        paths = {path.name: str(path.resolve()) for path in model_files(Path(model))}
        files = {name: self.identities.sha256(Path(path)) for name, path in paths.items()}
        return self._add(step, "fetch_model", {"paths": paths, "files": files}, files, {}, reads=[*paths.values()])

    def _fetch(self, name: str, source: Source) -> str:
        if source.hub:
            repository = ("dataset", source.hub, source.revision or "main")
            return self._from_hub(name, "fetch_data", repository, config=source.config, split=source.split)
        if source.path is None:
            settings = {"generated": source.generated, "tasks": toy.REVISION}
            return self._add(name, "fetch_data", settings, settings, {})
        paths = find_files(source.path, source.split)
        if len(paths) == 1:
            return self._fetch_file(name, paths[0])
        top, reads = os.path.commonpath(paths), [str(path.resolve()) for path in paths]
        identity = {"files": {os.path.relpath(path, top): self.identities.sha256(path.resolve()) for path in paths}}
        return self._add(
            name, "fetch_data", identity | {"path": source.path, "copies": reads}, identity, {}, reads=reads
        )

    def _fetch_file(self, name: str, path: Path) -> str:
        if not path.is_file():
            raise InputError(f"The file {path} does not exist. Relative paths start at the recipe that names them.")
        real = path.resolve()
        identity = {"sha256": self.identities.sha256(real), "suffix": ending(path.name)}
        return self._add(name, "fetch_data", identity | {"path": str(real)}, identity, {}, reads=[str(real)])

    def _functions(self, prefix: str, rewards: dict[Any, Reward]) -> dict[str, str]:
        """The inputs that hold users' functions, and the models of judges that a job serves."""
        inputs = {}
        for place, reward in rewards.items():
            step = f"{prefix}.fetch-reward-{place}"
            if isinstance(reward, Function):
                inputs[f"reward/{place}"] = self._fetch_file(step, Path(reward.path))
            elif isinstance(reward, Judge) and reward.serve:
                inputs[f"reward/{place}"] = self._fetch_model(step, reward.model)
        return inputs

    def _set(self, group: str, name: str) -> dict[str, str]:
        task = self.groups[group][name]
        if isinstance(task, StockTask) and not task.data:
            wanted = {"task": task.task}
            return {f"task/{name}": self._add(f"{group}.fetch-{name}", "fetch_task", wanted, [wanted, GRADING], {})}
        sources = enumerate(task.data or [])
        return {f"data/{name}/{i}": self._fetch(f"{group}.fetch-{name}-{i}", source) for i, source in sources}

    def _unseen(self, stage: Stage) -> list[tuple[str, Any, dict[str, Any]]]:
        """The evaluation sets to keep out of a stage: each one's fetch, its identity, and what `prepare` is told.

        Whole sets count, so that a task's name, limit or other settings can change without training anew.
        """
        found: dict[str, tuple[str, Any, dict[str, Any]]] = {}
        for group, tasks in self.groups.items():
            for name, task in tasks.items():
                wanted = name in stage.decontaminate if isinstance(stage.decontaminate, list) else stage.decontaminate
                if not wanted or isinstance(task, StopTask):
                    continue
                for step, source in zip(self.sets[group][name].values(), [*(task.data or []), None], strict=False):
                    reading = _chosen(source, include={"columns", "where"}) if source else {}
                    entry = {"task": name, "source": source and source.dump(exclude_none=True)}
                    found.setdefault(hash_json([step, reading]), (step, reading, entry))
        return [found[key] for key in sorted(found)]

    def _stage_settings(self, name: str) -> dict[str, Any]:
        return {"stage": self.recipe.stages[name].dump(exclude_none=True), "seed": self.recipe.seed}

    def _prepare(self, name: str) -> str:
        stage = self.recipe.stages[name]
        # Every stage keeps the base's tokenizer, so all data can be prepared before any training.
        inputs = {"model": self.models[BASE]}
        inputs |= {f"data/{i}": self._fetch(f"{name}.fetch-{i}", source) for i, source in enumerate(stage.data)}
        for i, source in enumerate(stage.data):
            if isinstance(source.held_out, str):
                inputs[f"held_out/{i}"] = self._fetch_file(f"{name}.fetch-held-out-{i}", Path(source.held_out))
        self.functions[name] = self._functions(name, dict(enumerate(_rewards(stage))))
        unseen = {f"unseen/{i}": found for i, found in enumerate(self._unseen(stage))}
        inputs |= self.functions[name] | {place: step for place, (step, _, _) in unseen.items()}
        identity = [_chosen(stage, include=PREPARING), _selection(stage.data), self.recipe.seed]
        identity += [[reward.identity() for reward in _rewards(stage)], [reading for _, reading, _ in unseen.values()]]
        settings = self._stage_settings(name) | {"unseen": {place: entry for place, (_, _, entry) in unseen.items()}}
        settings |= {"smoke": True} if "smoke" in self.mode else {}
        return self._add(f"{name}.prepare", "prepare", settings, identity, inputs)

    def _train(self, name: str, data: str) -> str:
        stage, parent, settings = self.recipe.stages[name], self.recipe.parent(name), self._stage_settings(name)
        inputs, gate = {"model": self.models[parent], "data": data} | self.functions[name], self.gates.get(parent)
        if isinstance(stage, Dpo) and stage.loss != "simpo":
            identity = [_chosen(stage, include=ORDERING), self.recipe.seed]
            inputs["reference"] = self._add(f"{name}.reference", "reference", settings, identity, {**inputs}, gate=gate)
        learning = _chosen(stage, exclude=SPEED_ONLY | WATCHING | PREPARING | NAMING | {"parent", "verl"})
        if isinstance(stage, Grpo) and (options := _chosen(stage.verl, exclude=VLLM_TUNING)):
            learning["verl"] = options
        callback = [found["path"]] if (found := FUNCTION.fullmatch(stage.callback or "")) else []
        if callback and not Path(callback[0]).is_file():
            raise InputError(f"stages.{name}.callback: the file {callback[0]} does not exist.")
        identity = [learning, self.recipe.seed]
        return self._add(f"{name}.train", stage.kind, settings, identity, inputs, gate=gate, reads=callback)

    def _items(self, group: str) -> dict[str, str]:
        """The inputs that an evaluation on these tasks needs."""
        tasks = self.groups[group]
        sets = {place: step for inputs in self.sets[group].values() for place, step in inputs.items()}
        functions = self._functions(group, {name: reward for name, task in tasks.items() for reward in _rewards(task)})
        stock = functions | {place: step for place, step in sets.items() if place.startswith("task/")}
        inputs = {"model": self.models[BASE]} | sets
        settings = {
            "tasks": {name: task.dump(exclude_none=True, exclude={"tolerance", "min"}) for name, task in tasks.items()}
        }
        identity = {
            name: [_chosen(task, exclude={"data", "reward", "tolerance", "min"}), _selection(task.data)]
            # Here a time-out is stored as a gap, which more time should be able to fill.
            + [[reward.identity(), reward.kind == "judge" or reward.timeout] for reward in _rewards(task)]
            for name, task in tasks.items()
        }
        return stock | {"items": self._add(f"{group}.prepare", "prepare_eval", settings, identity, inputs | stock)}

    def _eval(self, name: str, items: dict[str, str], prompts: list[str], checkpoint: int = 0) -> str:
        identity = GRADING | {"prompts": prompts} | ({"checkpoint": checkpoint} if checkpoint else {})
        settings: dict[str, Any] = identity | {"name": name, "batch_tokens": self.recipe.eval.batch_tokens}
        # A judge's address and limits are in no key, so the stored items may hold older ones.
        tasks = self.groups["release" if name == "export" else "eval"].items()
        settings["rewards"] = {
            task: reward.dump(exclude_none=True) for task, spec in tasks for reward in _rewards(spec)
        }
        label = f"{name}@{checkpoint}" if checkpoint else name
        return self._add(f"{label}.eval", "eval", settings, identity, items | {"model": self.models[name]})

    def _gate(self, name: str) -> str:
        recipe, parent = self.recipe, self.recipe.parent(name)
        tasks = recipe.eval.tasks.items()
        settings = {
            "name": name,
            "parent": parent,
            "gates": recipe.gates.dump(),
            "comparisons": sum(len({recipe.parent(stage), BASE}) for stage in recipe.stages),
            "tolerances": {task: spec.tolerance for task, spec in tasks if spec.tolerance is not None},
            "floors": {task: spec.min for task, spec in tasks if spec.min is not None},
        }
        inputs = {f"eval/{stage}": self.evals[stage] for stage in recipe.lineage(name)}
        inputs |= {"gate": self.gates[parent]} if parent != BASE else {}
        if checks := recipe.stages[name].checks:
            settings["checks"], inputs["train"] = checks, self.models[name]
        return self._add(f"{name}.gate", "gate", settings, settings, inputs, gate=self.gates.get(parent))

    def _export(self, last: str) -> str:
        inputs = {"model": self.models[last], "base": self.models[BASE]}
        inputs |= {f"gate/{stage}": self.gates[stage] for stage in self.recipe.lineage(last)[1:]}
        return self._add("export", "export", {}, {}, inputs, gate=self.gates[last])
