"""Collect a plan's steps and compute their keys, down to the file hashes and Hub revisions that they read."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.data import harbor, toy
from posttrain.data.opening import full_suffix
from posttrain.data.prefix_files import digest_of, files_in
from posttrain.data.read import find_documents, find_files
from posttrain.recipe.common import Settings
from posttrain.recipe.paths import PathMark, map_paths, numbered_name, paths_of
from posttrain.recipe.rewards import Reward, judge_devices
from posttrain.recipe.schema import BASE, Recipe
from posttrain.recipe.source import Source
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.recipe.tools import SandboxTool, Tool, has_sandbox
from posttrain.rewards.user_code import imported_files
from posttrain.sizing.dims import model_files
from posttrain.store.kinds import kind_of
from posttrain.store.spec import Needs, Step, key_of
from posttrain.utils.errors import InputError
from posttrain.utils.files import CACHE_ABOVE, hash_file, read_json, write_json

LOCATION_KEYS = {"path", "hub", "generated", "documents", "file", "config", "split", "revision", "prefixes", "license"}
LOCATION_KEYS |= {"stage"}
"""These settings say where a source is. A step's key hashes its content in their place."""
Repository = tuple[str, str, str]
"""A repository is given by its type (`model` or `dataset`), its id and the requested revision."""


def _read_or_empty(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except FileNotFoundError:
        return {}
    except ValueError:
        raise InputError(f"{path} is damaged. Remove it, and it will be written again.") from None


class SourceResolver:
    """This hashes files, and pins each Hub revision once for a work folder, so no change on the Hub alters a run."""

    def __init__(self, workdir: Path) -> None:
        self._pins_file, self._hashes_file = workdir / "pins.json", workdir / "cache" / "hashes.json"
        self.unresolved: set[Repository] = set()

    def sha256(self, path: Path) -> str:
        try:
            status = path.stat()
            if status.st_size <= CACHE_ABOVE:
                return hash_file(path)
            stamp, known = [status.st_size, status.st_mtime_ns, status.st_ctime_ns], _read_or_empty(self._hashes_file)
            if known.get(str(path), {}).get("stamp") != stamp:
                known[str(path)] = {"stamp": stamp, "sha256": hash_file(path)}
                with suppress(OSError):  # Planning works without a writable work folder.
                    write_json(self._hashes_file, known)
            return str(known[str(path)]["sha256"])
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None

    def revision(self, repository: Repository) -> str:
        """Return the pinned commit, or a placeholder until `resolve` has asked the Hub."""
        if re.fullmatch("[0-9a-f]{40}", repository[2]):
            return repository[2]
        pinned = _read_or_empty(self._pins_file).get(_label(repository))
        if pinned is None:
            self.unresolved.add(repository)
        return str(pinned or f"unresolved {repository[2]}")

    def pinned(self, label: str) -> str | None:
        return _read_or_empty(self._pins_file).get(label)

    def pins(self, repositories: set[Repository]) -> dict[str, str]:
        return {_label(each): self.revision(each) for each in sorted(repositories - self.unresolved)}

    def adopt(self, pins: dict[str, str]) -> None:
        write_json(self._pins_file, _read_or_empty(self._pins_file) | pins)

    def resolve(self, repositories: set[Repository]) -> None:
        for repository in sorted(repositories):
            self.adopt({_label(repository): _ask_hub(repository)})
        self.unresolved -= repositories


def _label(repository: Repository) -> str:
    return "{} {}@{}".format(*repository)


def image_pin(name: str) -> str:
    """Return the label under which a task's image is pinned to its digest."""
    return f"image {name}"


def _ask_hub(repository: Repository) -> str:
    from huggingface_hub import HfApi

    kind, hub, revision = repository
    try:
        return str(HfApi().repo_info(hub, repo_type=kind, revision=revision, timeout=30).sha)
    except Exception as error:
        cause = str(error).strip().splitlines()[:1] or [type(error).__name__]
        raise InputError(
            f"The {kind} {hub}@{revision} is not a local path, and the Hub did not give it: {cause[0]}\n"
            "Check the name, the network and, for a gated repository, `hf auth login`."
        ) from None


def _needs_of(recipe: Recipe, name: str, kind: str) -> Needs:
    """Return what a step needs beyond the train image and one device. `name` is its stage or model."""
    judges, stage = recipe.judges_of(name, kind), recipe.trained_trials.get(name) if kind in STAGE_KINDS else None
    # An evaluation serves one judge at a time.
    one_by_one = max((judge_devices([judge]) for judge in judges), default=0)
    devices = one_by_one if kind in ("eval", "gate") else judge_devices(judges)
    sandboxes = kind == "fetch_images" or any(has_sandbox(each.offered_tools) for each in recipe.scorers_of(name, kind))
    needs = partial(Needs, judge_devices=devices, sandboxes=sandboxes)
    if stage and stage.rollouts:
        return needs(vllm=stage.rollouts.uses_vllm, verl=stage.on_verl)
    return needs(vllm=kind_of(kind).gpus == "replicated" and recipe.eval.engine == "vllm")


def needs_vllm_image(recipe: Recipe) -> bool:
    steps = [*recipe.scoring_steps, *((label, stage.kind) for label, stage in recipe.trained_trials.items())]
    return any(_needs_of(recipe, name, kind).vllm_image for name, kind in steps)


def non_defaults(settings: Settings, **fields: set[str]) -> dict[str, Any]:
    return settings.dump(exclude_defaults=True, **fields)


def row_selection(sources: list[Source] | None) -> list[dict[str, Any]]:
    """Return the settings that select each source's rows. Its content is in the key of its fetch."""
    return [
        non_defaults(source, exclude=LOCATION_KEYS | (set() if isinstance(source.held_out, list) else {"held_out"}))
        for source in sources or []
    ]


class PrefixInputs(NamedTuple):
    """A step that reads embedding prefixes adds these to its own settings, identity and reads."""

    settings: dict[str, Any]
    identity: list[Any]
    reads: list[str]


class Graph:
    def __init__(self, recipe: Recipe, resolver: SourceResolver, mode: dict[str, Any]) -> None:
        self.recipe, self.resolver, self.mode = recipe, resolver, mode
        self.steps: list[Step] = []
        self.repositories: dict[str, Repository] = {}  # By step name.
        self.models: dict[str, str] = {}  # Each stage's name maps to the id of the step that holds its model.
        self.gates: dict[str, str] = {}
        self.generated: dict[str, str] = {}  # Each generate stage's name maps to the id of the step with its rows.
        self.first_adapter: str | None = None
        self._branch: str | None = None
        self._digest = cache(digest_of)

    @contextmanager
    def branch(self, label: str) -> Iterator[None]:
        """Mark the steps that are added in this block as able to run beside those of other branches."""
        self._branch = label
        yield
        self._branch = None

    @contextmanager
    def without_repeats(self) -> Iterator[None]:
        """Leave out the steps added in this block that the plan already has under another name."""
        before = len(self.steps)
        yield
        added, self.steps[before:] = self.steps[before:], []
        for step in added:
            self.steps += [] if any(each.id == step.id for each in self.steps) else [step]

    def add(
        self, name: str, kind: str, settings: dict[str, Any], identity: Any, inputs: dict[str, str], **rest: Any
    ) -> str:
        """Add a step and return its id. It runs with `settings`, and its key hashes only `identity` and `inputs`."""
        revision, mode = kind_of(kind).revision, {} if kind_of(kind).network else self.mode
        keyed_by = {"identity": identity} | mode
        key, stage = key_of(kind, revision, keyed_by, inputs), name.partition(".")[0]
        rest |= {} if "smoke" in mode else {"keyed_by": keyed_by}  # A smoke run must compute, and not adopt a result.
        rest |= {"needs": _needs_of(self.recipe, stage, kind), "branch": self._branch, "revision": revision}
        step = Step(name=name, stage=stage, kind=kind, key=key, settings=settings, inputs=inputs, **rest)
        self.steps.append(step)
        return step.id

    def model_inputs(self, model: str) -> dict[str, str]:
        """Return the inputs that load one of the recipe's models. With `quantize`, a stage gives an adapter."""
        base = self.models[BASE]
        adapter = self.first_adapter if model == base else self.recipe.quantize and model
        return {"model": base, "adapter": adapter} if adapter else {"model": model}

    def prefixes(self, sources: Iterable[Source]) -> PrefixInputs:
        named = [source.prefixes for source in sources]
        planned = [[folder, self._digest(Path(folder))] for folder in dict.fromkeys(named) if folder]
        if not planned:
            return PrefixInputs({}, [], [])
        files = [path for folder, _ in planned for path in files_in(Path(folder))]
        reads = {folder for folder, _ in planned} | {str(path.resolve().parent) for path in files}
        places = [[named.index(folder), self._digest(Path(folder))] if folder else None for folder in named]
        return PrefixInputs({"prefixes": planned}, places, sorted(reads))

    def fetch_model(self, name: str, model: str, **rest: Any) -> str:
        if model.startswith("/"):
            return self.fetch_local_model(name, model_files(Path(model)), **rest)
        hub, _, revision = model.partition("@")
        return self._from_hub(name, "fetch_model", ("model", hub, revision or "main"), {}, **rest)

    def fetch_local_model(self, name: str, found: list[Path], **rest: Any) -> str:
        paths = {path.name: str(path.resolve()) for path in found}
        files = {name: self.resolver.sha256(Path(path)) for name, path in paths.items()}
        settings = {"paths": paths, "files": files}
        return self.add(name, "fetch_model", settings, files, {}, reads=[*paths.values()], **rest)

    def fetch(self, name: str, source: Source) -> str:
        if source.stage:
            return self.generated[source.stage]
        if source.hub:
            wanted = {"file": source.file} if source.file else {"config": source.config, "split": source.split}
            return self._from_hub(name, "fetch_data", ("dataset", source.hub, source.revision or "main"), wanted)
        if source.documents:
            return self._fetch_files(name, source.documents, find_documents(source.documents))
        if source.path is None:
            settings = {"generated": source.generated, "tasks": toy.REVISION}
            return self.add(name, "fetch_data", settings, settings, {})
        if harbor.task_folders(source.path):
            digest = hashlib.sha256()
            for line in harbor.as_lines(source.path):
                digest.update(line)
            identity, folder = {"sha256": digest.hexdigest(), "suffix": ".jsonl"}, str(Path(source.path).resolve())
            return self.add(name, "fetch_data", identity | {"harbor": folder}, identity, {}, reads=[folder])
        paths = find_files(source.path, source.split)
        return self.fetch_file(name, paths[0]) if len(paths) == 1 else self._fetch_files(name, source.path, paths)

    def fetch_file(self, name: str, path: Path, imported: Mapping[str, Path] | None = None) -> str:
        if not path.is_file():
            raise InputError(f"The file {path} does not exist. Relative paths start at the recipe that names them.")
        real = path.resolve()
        identity: dict[str, Any] = {"sha256": self.resolver.sha256(real), "suffix": full_suffix(path.name)}
        settings: dict[str, Any] = {"path": str(real)}
        copies = {place: str(file.resolve()) for place, file in (imported or {}).items()}
        if copies:
            identity["imports"] = {place: self.resolver.sha256(Path(file)) for place, file in copies.items()}
            settings["paths"] = copies
        return self.add(name, "fetch_data", identity | settings, identity, {}, reads=[str(real), *copies.values()])

    def fetch_rewards(self, prefix: str, rewards: Mapping[Any, Reward]) -> dict[str, str]:
        """Add the steps that fetch the files and models that rewards name, and return them as inputs."""
        inputs: dict[str, str] = {}
        for place, reward in rewards.items():
            inputs |= self._fetch_paths(f"{prefix}.fetch-reward-{place}", f"reward/{place}", reward)
        return inputs

    def fetch_tools(
        self, prefix: str, tools: Sequence[Tool], data: Sequence[tuple[Source, str]], task: str = ""
    ) -> dict[str, str]:
        """`data` has the sources whose rows are offered the tools, each with the step that fetches it."""
        inputs: dict[str, str] = {}
        for place, tool in enumerate(tools):
            step = "-".join(filter(None, [f"{prefix}.fetch-tool", task, str(place)]))
            if isinstance(tool, SandboxTool):
                inputs[f"tool/{task}/{place}"] = self._fetch_images(
                    step.replace("fetch-tool", "fetch-images"), tool, data
                )
            else:
                inputs |= self._fetch_paths(step, f"tool/{task}/{place}", tool)
        return inputs

    def _fetch_images(self, name: str, tool: SandboxTool, data: Sequence[tuple[Source, str]]) -> str:
        def checksum(path: str, mark: PathMark) -> str:
            return self.resolver.sha256(Path(path).resolve())

        sources = [source for source, _ in data]
        if any(source.stage for source in sources):
            raise InputError(f"{name}: a sandbox's images are fetched before the queue, so no stage can make its rows.")
        named = map_paths(non_defaults(tool, include={"image", "images", "where"}), SandboxTool, checksum)
        settings = {"tool": tool.dump(), "sources": [source.dump(exclude_none=True) for source in sources]}
        inputs = {f"data/{number}": step for number, (_, step) in enumerate(data)}
        return self.add(name, "fetch_images", settings, [named, row_selection(sources)], inputs)

    def _fetch_paths(self, step: str, name: str, settings: Settings) -> dict[str, str]:
        inputs = {}
        for number, (path, mark) in enumerate(paths_of(settings)):
            own = numbered_name(step, number)
            if mark.content == "model":
                fetched = self.fetch_model(own, path, linked=False)
            elif mark.content == "documents":
                fetched = self.fetch(own, Source(documents=path))
            else:
                fetched = self.fetch_file(own, Path(path), imported_files(Path(path)) if mark.content == "code" else {})
            inputs[numbered_name(name, number)] = fetched
        return inputs

    def _from_hub(self, name: str, kind: str, repository: Repository, wanted: Mapping[str, Any], **rest: Any) -> str:
        self.repositories[name] = repository
        settings = {"hub": repository[1], "revision": self.resolver.revision(repository), **wanted}
        return self.add(name, kind, settings, settings, {}, **rest)

    def _fetch_files(self, name: str, written: str, paths: list[Path]) -> str:
        top, reads = os.path.commonpath([path.parent for path in paths]), [str(path.resolve()) for path in paths]
        identity = {"files": {os.path.relpath(path, top): self.resolver.sha256(path.resolve()) for path in paths}}
        return self.add(name, "fetch_data", identity | {"path": written, "copies": reads}, identity, {}, reads=reads)
