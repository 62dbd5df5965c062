"""Plan the steps of a merge stage."""

from pathlib import Path
from typing import Any

from posttrain.merge.formats import check_compatible, checkpoint_files, format_of, read_adapter_config
from posttrain.merge.selection import coefficients, select_checkpoints
from posttrain.plan.graph import Graph
from posttrain.recipe.branching import split_checkpoint
from posttrain.recipe.merge import Merge, MergeOptions, is_external
from posttrain.recipe.schema import BASE
from posttrain.utils.errors import InputError
from posttrain.utils.files import file_fingerprint

IN_IMAGE = ("/opt/", "/usr/", "/bin/")

MergeInput = dict[str, Any]
"""It has a `label`, and either the step's `input` with an optional update in `step`, or its copies' `folders`."""


class MergePlan:
    """This plans one merge stage. Local folders are read in place, since they can hold terabytes."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.recipe, self.name = graph, graph.recipe, name
        self.fetched: dict[str, str] = {}

    def _input(self, model: str, inputs: dict[str, str]) -> MergeInput:
        if model.startswith("/"):
            return {"label": Path(model).name, "folders": [model]}
        place, (name, step) = f"part/{len(inputs)}", (model, None) if is_external(model) else split_checkpoint(model)
        if is_external(model) and model not in self.fetched:
            self.fetched[model] = self.graph.fetch_model(f"{self.name}.fetch-{len(self.fetched)}", model, linked=False)
        inputs[place] = self.fetched.get(model) or self.graph.models[name]
        trained = not is_external(model) and not self.recipe.trained.keys().isdisjoint(self.recipe.ancestry(name))
        every = self.recipe.trained[name].keep_every if name in self.recipe.trained else None
        return {"label": model, "input": place, "step": step, "trained": trained, "keep_every": every}

    def _sources(self, stage: Merge, inputs: dict[str, str]) -> list[MergeInput]:
        models = self.recipe.merged(self.name)
        if not (stage.by_step and is_external(models[0])):
            return [self._input(model, inputs) for model in models]
        return [
            {"label": "/".join(pick.copies[0].parts[-2:]), "step": pick.step, "folders": list(map(str, pick.copies))}
            for pick in select_checkpoints(list(map(Path, models)), stage)
        ]

    def make(self, label: str, stage: Merge) -> str:
        try:
            return self._make(label, stage)
        except InputError as error:
            raise InputError(f"stages.{self.name}: {error}") from None

    def _make(self, label: str, stage: Merge) -> str:
        inputs = {"base": self.graph.models[BASE]}
        parts: dict[str, list[MergeInput]] = {"sources": self._sources(stage, inputs)}
        count = stage.count(len(parts["sources"]))
        parts["anchor"] = [self._input(stage.anchor or BASE, inputs)] if stage.takes_anchor(count) else []
        parts["adapter"] = [self._input(stage.adapter, inputs)] if stage.adapter else []
        coefficients(stage, count)
        folders = [Path(folder) for each in parts.values() for source in each for folder in source.get("folders", [])]
        self._check(parts)
        files = {str(folder): checkpoint_files(folder) for folder in folders}
        stamps = {folder: {str(path): file_fingerprint(path) for path in paths} for folder, paths in files.items()}
        options = stage.dump(exclude_defaults=True, include=set(MergeOptions.model_fields))
        identity = [options, {kind: [_identity(source, stamps) for source in each] for kind, each in parts.items()}]
        megatron = any(format_of(Path(first)) == "megatron" for first in parts["sources"][0].get("folders", [])[:1])
        if megatron != bool(stage.convert):
            raise InputError(
                "Megatron's checkpoints need `convert`, the command that makes their average a transformers model."
                if megatron
                else "`convert` is for Megatron's checkpoints, and these are none."
            )
        gates = [self.graph.gates[name] for name in self.recipe.uses(self.name) if name != BASE]
        linked = {str(path.resolve()) for paths in files.values() for path in paths if path.is_symlink()}
        reads = sorted({str(place) for path in folders for place in (path, path.resolve())} | linked)
        running = {"resources": stage.resources.dump(exclude_none=True)}
        settings = parts | running | {"blend": options, "stamps": stamps}
        merged = self.graph.add(f"{label}.merge", "merge", settings, identity, inputs, more_gates=gates, reads=reads)
        return self._convert(label, stage.convert, merged, running) if stage.convert else merged

    def _check(self, parts: dict[str, list[MergeInput]]) -> None:
        """Check that the models are compatible. A local base stands in for a stage, which will have its tensors."""
        models, base = [*parts["anchor"], *parts["sources"]], self.recipe.model
        stages = any("input" in source and not is_external(source["label"]) for source in models)
        like = [base] if stages and isinstance(base, str) and base.startswith("/") else []
        check_compatible(map(Path, [*like, *(folder for source in models for folder in source.get("folders", []))]))
        for source in parts["adapter"]:
            read_adapter_config(Path(source["folders"][0]))

    def _convert(self, label: str, words: list[str], merged: str, running: dict[str, Any]) -> str:
        """Add the conversion as its own step, so that a mistake in the command does not repeat the merge."""
        named = [word.partition("=")[2] if word.startswith("-") else word for word in words if "{" not in word]
        paths = [Path(word) for word in named if word.startswith("/") and not word.startswith(IN_IMAGE)]
        if missing := [path for path in paths if not path.exists()]:
            raise InputError(f"convert: {missing[0]} does not exist.")
        identity = [[Path(word).name, file_fingerprint(Path(word))] if Path(word) in paths else word for word in words]
        inputs = {"merged": merged, "base": self.graph.models[BASE]}
        # A script mostly imports its neighbours.
        reads = [str(path.parent if path.suffix in (".py", ".sh") else path) for path in paths]
        return self.graph.add(f"{label}.convert", "convert", running | {"words": words}, identity, inputs, reads=reads)


def _identity(source: MergeInput, stamps: dict[str, dict[str, Any]]) -> Any:
    copies = [{Path(path).name: mark for path, mark in stamps[folder].items()} for folder in source.get("folders", [])]
    return [source.get("input"), source.get("step"), copies]
