"""Expand a recipe into steps, in an order that finds bad data before any training."""

from pathlib import Path
from typing import Any

from posttrain.data import toy
from posttrain.merge.formats import read_adapter_config
from posttrain.plan.card_settings import card_settings
from posttrain.plan.checkpoint_retention import merge_retention
from posttrain.plan.evaluation import EvalPlan, SecondLookPlan
from posttrain.plan.gates import GatePlan
from posttrain.plan.generation import GenerationPlan
from posttrain.plan.graph import Graph, SourceResolver
from posttrain.plan.merging import MergePlan
from posttrain.plan.preparation import DataPlan
from posttrain.plan.training import TrainingPlan, add_sweep, decays_of
from posttrain.recipe.layers import MAX_BYTES
from posttrain.recipe.schema import BASE, QWEN_TEMPLATE, VALIDATION, Recipe, TinyBase
from posttrain.recipe.stages import Stage
from posttrain.sizing.dims import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from posttrain.utils.errors import InputError
from posttrain.utils.files import open_text


def _adapter_files(recipe: Recipe) -> list[Path]:
    folder = Path(str(recipe.adapter))
    config = read_adapter_config(folder)
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} lacks {ADAPTER_WEIGHTS}. posttrain reads weights from safetensors files only.")
    if config.get("modules_to_save") or config.get("bias", "none") != "none":
        raise InputError(f"The adapter {folder} also holds whole layers or biases. Fold it in with `posttrain merge`.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    for name, stage in recipe.trained_trials.items():
        if stage.lora and (stage.lora.rank, stage.lora.alpha) != (rank, alpha):
            raise InputError(
                f"stages.{name} goes on with the adapter, so it needs `lora: {{rank: {rank}, alpha: {alpha}}}`."
            )
    return [folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS]


def _read_template(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"chat_template: {path} is no file of up to {MAX_BYTES:,} bytes. Name one, or {QWEN_TEMPLATE}."
        )
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeError:
        raise InputError(f"chat_template: {path} is not UTF-8 text. Save it as UTF-8.") from None


class RecipeGraph(Graph):
    def __init__(self, recipe: Recipe, resolver: SourceResolver, mode: dict[str, Any]) -> None:
        super().__init__(recipe, resolver, mode)
        self.original = self._add_base()
        self.models[BASE] = self._add_template(recipe.chat_template) if recipe.chat_template else self.original
        if recipe.adapter:
            self.first_adapter = self.fetch_local_model("base.fetch-adapter", _adapter_files(recipe), linked=False)
        groups = {"eval": recipe.eval.tasks, "release": recipe.eval.release, VALIDATION: recipe.eval.validation}
        plans = [EvalPlan(self, group, tasks, self.models[BASE]) for group, tasks in groups.items() if tasks]
        second = SecondLookPlan(plans[0]) if recipe.modelling else None
        self._unseen = [*plans, *filter(None, [second])]
        self.training: dict[str, TrainingPlan] = {}
        self.generation: dict[str, GenerationPlan] = {}
        for name, stage in recipe.reading.items():
            if not any(source.stage for source in stage.data):
                self._prepare(name)
        # Stages that only make data have nothing to evaluate.
        evaluated = plans if recipe.modelling or not recipe.stages else []
        self.eval_plans = {plan.group: plan for plan in evaluated if plan.group != "release" or recipe.exported}
        for plan in self.eval_plans.values():
            plan.prepare()
        if VALIDATION in self.eval_plans:
            self._add_leakage_check()
        gates = GatePlan(second) if second else None
        self.evals = {BASE: plans[0].score(BASE, self.models[BASE])} if evaluated else {}
        for name in recipe.stages:
            self._add_stage(name, gates)
        self._check_forks()
        if evaluated:
            self._add_export()
        merge_retention(self.steps)
        self.steps.sort(key=lambda step: not step.fetches)

    def _prepare(self, name: str) -> None:
        if stage := self.recipe.generating.get(name):
            self.generation[name] = GenerationPlan(self, name, stage, self._unseen)
        else:
            self.training[name] = TrainingPlan(self, name, self.recipe.trained[name], self._unseen)

    def _add_stage(self, name: str, gates: GatePlan | None) -> None:
        if name in self.recipe.reading and name not in (*self.training, *self.generation):
            self._prepare(name)  # It reads the rows of an earlier stage.
        if name in self.generation:
            self.generated[name] = self.generation[name].make()
            return
        stage, gated = self.recipe.stages[name], self.eval_plans["eval"]
        self.models[name] = self._add_model(name)
        self.evals[name] = gated.score(name, self.models[name])
        for number in stage.evaluated_updates if isinstance(stage, Stage) else []:
            gated.score(name, self.models[name], number)
        assert gates
        self.gates[name] = gates.add(name, self.evals)

    def _add_base(self) -> str:
        model = self.recipe.model
        if isinstance(model, TinyBase):
            settings = {"steps": model.steps, "seed": self.recipe.seed, "tasks": toy.REVISION}
            settings |= model.dump(include={"tool"}, exclude_defaults=True)
            return self.add("base.pretrain", "tiny_base", settings, settings, {})
        return self.fetch_model("base.fetch", model)

    def _add_template(self, template: str) -> str:
        if isinstance(self.recipe.model, TinyBase):
            raise InputError("chat_template: the tiny base is pretrained with Qwen3.5's template, and takes no other.")
        settings = {"template": None if template == QWEN_TEMPLATE else _read_template(Path(template))}
        return self.add("base.template", "template", settings, settings, {"model": self.original})

    def _add_leakage_check(self) -> None:
        """Add the leakage check. No step takes it as an input, so a change to the reported tasks repeats no sweep."""
        inputs = {
            f"{group}/{place}": step
            for group, plan in self.eval_plans.items()
            for place, step in plan.inputs.items()
            if place == "items" or place.startswith("task/")
        }
        self.add(f"{VALIDATION}.check", "apart", {}, {}, inputs)

    def _add_model(self, name: str) -> str:
        stages: dict[str, Any] = {label: trial.stage for label, trial in self.recipe.trials_of(name).items()}
        training, merging = self.training.get(name), MergePlan(self, name)
        inputs = {label: training.inputs(label, stage) for label, stage in stages.items()} if training else {}

        def make(label: str) -> str:
            stage = stages[label]
            return training.make(label, stage, inputs[label]) if training else merging.make(label, stage)

        return make(name) if name in stages else add_sweep(self, name, self.eval_plans.get(VALIDATION), make)

    def _check_forks(self) -> None:
        """Refuse a fork whose inherited schedule depends on other data, which its own check cannot count."""
        for name, training in self.training.items():
            for decay in decays_of(self.recipe, name):
                if "steps" not in decay["stage"] and training.data != self.training[decay["name"]].data:
                    raise InputError(
                        f"stages.{name} has other data, so it needs a `schedule`, or `steps` in {decay['name']}."
                    )

    def fork_warnings(self) -> list[str]:
        forks = {name: self.recipe.parent(name) for name in self.training if self.recipe.continues(name)}
        return [
            f"{name}: its data is not prepared as {parent}'s was, so it starts at the beginning of its own."
            for name, parent in forks.items()
            if self.training[name].data != self.training[parent].data
        ]

    def _add_export(self) -> None:
        last, release, scored = self.recipe.exported, self.eval_plans.get("release"), {}
        if last:
            stages = self.recipe.lineage(last)[1:]
            gates = {f"gate/{stage}": self.gates[stage] for stage in stages if stage in self.gates}
            model = self.models[last]
            if self.recipe.quantize:
                model = self.add("export.fold", "fold", {}, {}, self.model_inputs(model), gate=self.gates[last])
            inputs = {"model": model, "base": self.original} | gates
            exported = self.add("export", "export", {}, {}, inputs, gate=self.gates[last])
            settings, card_inputs = card_settings(self.recipe, stages), inputs | self._card_inputs(stages)
            card_inputs["model"] = exported
            self.add("export.card", "card", settings, settings, card_inputs)
            # The folded weights compute what the adapter on the NF4 base does, and need four times the memory.
            released = self.models[last] if self.recipe.quantize else exported
            scored = {"release/export": release.score("export", released)} if release else {}
        for name, model in self.recipe.eval.references.items():
            fetched = self.fetch_model(f"{name}.fetch", model, linked=False)
            scored[f"release/{name}"] = (release or self.eval_plans["eval"]).score(name, fetched)
        if release:
            self.add("export.release-card", "card", settings, settings, card_inputs | scored)

    def _card_inputs(self, stages: list[str]) -> dict[str, str]:
        made = [name for name in stages if name in self.models]
        inputs = {f"eval/{name}": self.evals[name] for name in [BASE, *made]}
        inputs |= {f"stage/{name}": self.models[name] for name in made}
        plans: dict[str, DataPlan] = {**self.training, **self.generation}
        for name in filter(plans.get, stages):
            inputs[f"data/{name}"] = plans[name].data
            inputs |= {f"source/{name}/{i}": step for i, step in enumerate(plans[name].sources.values())}
            for place, model in self.recipe.outside_teachers(name).items():
                with self.without_repeats():
                    inputs[f"teacher/{name}/{place}"] = self.fetch_model(f"{name}.fetch-teacher", model, linked=False)
        return inputs
