"""Load and validate a recipe or site from a name or file and `--set` options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from posttrain.recipe import layers
from posttrain.recipe.common import APPEND, Settings, UnknownKeyError
from posttrain.recipe.editing import editing, finish_editing, overlay_recipe
from posttrain.recipe.evaluation import drop_other_suites, suites_of, with_suites
from posttrain.recipe.generate import GENERATE, Generate
from posttrain.recipe.layers import Keys, RawConfig
from posttrain.recipe.paths import resolve_paths
from posttrain.recipe.rewards import Reward, Rewards
from posttrain.recipe.schema import Recipe
from posttrain.recipe.site import Site
from posttrain.recipe.source import Source
from posttrain.recipe.tools import AnyTool, SandboxTool, Tool
from posttrain.utils import shipped
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import expand_home, user_name

S = TypeVar("S", bound=Settings)
ACCOUNT = "{account}"
_resolve_recipe_paths = partial(resolve_paths, schema=Recipe)
_resolve_site_paths = partial(resolve_paths, schema=Site)


class _RewardList(Settings):
    rewards: Rewards


class _OneTool(Settings):
    tool: AnyTool


def load_recipe(name: str, sets: Sequence[str] = ()) -> Recipe:
    return checked_recipe(with_changes(read_layers(name), sets))[0]


def checked_recipe(layered: RawConfig) -> tuple[Recipe, list[str]]:
    """Return the recipe, and sentences about what the layers removed without being asked to."""
    finish_editing(document := deepcopy(layered))
    recipe = _validate(Recipe, document := with_suites(document))
    if not recipe.stages:
        raise InputError(f"{document.origin(('stages',))}: stages: there is none. `posttrain eval` only evaluates.")
    return recipe, document.notices


def load_evaluation(model: str, suites: Sequence[str], full: bool, sets: Sequence[str]) -> Recipe:
    """Build a recipe without stages from the arguments of `posttrain eval`."""
    name = re.sub(r"[^\w.+-]+", "-", "-".join(Path(model).parts[-3:])).strip(".+-")[-70:]
    evaluation = {"base_prompt": "chat", "suites": [*suites]}
    document = RawConfig({"name": f"eval-{name}", "model": model, "stages": {}, "eval": evaluation}, {(): "eval"})
    for keys, value, origin in _assignments(sets):
        if keys[0] not in ("site", "eval", "name") or keys[:2] in (("eval", "release"), ("eval", "validation")):
            example = "eval.tasks.gsm8k={}"
            raise InputError(f"{origin}: here only name, and keys of the site or of eval, such as {example}.")
        if keys[0] != "site":
            document.set(keys, value, origin)
    _resolve_recipe_paths(document.values, Path.cwd())
    return _validate(Recipe, with_suites(document, {"full" if full else "quick": "tasks"}))


def load_generation(
    model: str, name: str, stage: dict[str, Any], rewards: Sequence[str], sets: Sequence[str]
) -> Recipe:
    """Build a recipe with one generate stage from the arguments of `posttrain generate`."""
    stage = stage | {"rewards": [reward.dump(exclude_none=True) for reward in load_rewards(rewards)] if rewards else []}
    run = "generate-" + re.sub(r"[^\w.+-]+", "-", name)[-60:]
    document = RawConfig({"name": run, "model": model, "stages": {GENERATE: stage}}, {(): GENERATE})
    _resolve_recipe_paths(document.values, Path.cwd())
    # The stage's own keys need no prefix here.
    own = [f"{GENERATE}.{text}" if re.split("[.=]", text)[0] in Generate.written_keys() else text for text in sets]
    return _validate(Recipe, with_suites(_with_sets(document, own)))


def read_recipe(name: str, sets: Sequence[str] = ()) -> RawConfig:
    """Return a recipe's merged layers, without validation or defaults."""
    finish_editing(document := with_changes(read_layers(name), sets))
    return document


def read_layers(source: str | dict[str, Any]) -> RawConfig:
    """Merge a shipped recipe, a file or a file's content over what it extends."""
    if isinstance(source, str):
        path, top = layers.find(source, shipped.RECIPES, Path.cwd()), None
    else:
        path, top = Path.cwd() / "recipe", RawConfig(source, dict.fromkeys(layers.all_keys(source), "recipe"))
    return layers.load(path, shipped.RECIPES, _resolve_recipe_paths, overlay_recipe, top)


def with_changes(lower: RawConfig, sets: Sequence[str]) -> RawConfig:
    """Return a copy with one more layer. All of `--set` is one, so its order does not decide a suite's tasks."""
    drop_other_suites(document := deepcopy(lower), suites_of(_with_sets(deepcopy(lower), sets)))
    return _with_sets(document, sets)


def _with_sets(document: RawConfig, sets: Sequence[str]) -> RawConfig:
    with editing(document):
        for keys, value, origin in (each for each in _assignments(sets) if each[0][0] != "site"):
            document.set(_recipe_keys(keys, document, origin), value, origin)
            _resolve_recipe_paths(document.values, Path.cwd())
            document.append_lists()
    return document


def detect_site() -> str:
    for path in sorted(shipped.SITES.glob("*.yaml")):
        marker = re.search(r"^detect: (\S+)", path.read_text(), re.MULTILINE)
        if marker and Path(marker[1]).exists():
            return path.stem
    return "local"


def load_site(name: str, sets: Sequence[str] = (), options: Mapping[str, str | None] = {}) -> Site:
    """Load a site. `options` holds the keys that have a command-line option of their own."""
    document = layers.load(layers.find(name, shipped.SITES, Path.cwd()), shipped.SITES, _resolve_site_paths)
    for keys, value, origin in _assignments(sets):
        if keys[0] == "site":
            if len(keys) == 1:
                raise InputError(f"{origin}: name one of the site's keys, as in site.container=always, or use --site.")
            document.set(keys[1:], value, origin)
            _resolve_site_paths(document.values, Path.cwd())
            document.append_lists()
    for key, given in options.items():
        if given is not None:
            document.values[key], document.origins[(key,)] = given, f"--{key}"
    return _fill_placeholders(_validate(Site, document))


def _fill_placeholders(site: Site) -> Site:
    """Fill in `{user}` and `{account}`. Without an account its placeholder stays, since `plan` needs none."""

    def fill(path: str) -> str:
        named = path.replace("{user}", user_name()).replace(ACCOUNT, site.account or ACCOUNT)
        return str(expand_home(named).resolve())

    binds = [path.replace(ACCOUNT, site.account or ACCOUNT) for path in site.binds]
    return site.model_copy(update={"workdir": fill(site.workdir), "image_dir": fill(site.image_dir), "binds": binds})


def _assignments(sets: Sequence[str]) -> Iterator[tuple[Keys, str, str]]:
    for text in sets:
        key, equals, value = text.partition("=")
        keys = tuple(key.strip().split("."))
        if not equals or not all(keys) or len(keys) > layers.MAX_DEPTH:
            raise InputError(f"--set {text}: write KEY=VALUE, as in sft.steps=20.")
        yield keys, value, f"--set {key}"


def _recipe_keys(keys: Keys, document: RawConfig, origin: str) -> Keys:
    """Expand a short key: `sft.steps` stands for `stages.sft.steps`."""
    stages = written if isinstance(written := document.values.get("stages"), dict) else {}
    if keys[0] in (*Recipe.written_keys(), f"compare{APPEND}"):
        return keys
    if keys[0] in stages:
        return ("stages", *keys)
    choices = [*stages, *Recipe.written_keys(), "site"]
    raise InputError(f"{origin}: '{keys[0]}' is neither a stage nor a recipe key. {suggest(keys[0], choices)}")


def load_rewards(written: Sequence[str]) -> list[Reward]:
    """Validate `--reward` options, each written as in a recipe's list."""
    document = RawConfig({"rewards": []}, {(): "--reward"})
    for text in written:
        one = RawConfig({"reward": text})
        if text.lstrip().startswith("{"):
            one.set(("reward",), text, "--reward")
        document.values["rewards"].append(one.values.get("reward"))
    resolve_paths(document.values, Path.cwd(), _RewardList)
    return _validate(_RewardList, document).rewards


def load_tool(written: str) -> Tool:
    """Validate `--tool`, which is written as in a recipe's list."""
    document = RawConfig({"tool": written}, {(): "--tool"})
    if written.lstrip().startswith("{"):
        document.set(("tool",), written, "--tool")
    resolve_paths(document.values, Path.cwd(), _OneTool)
    return _validate(_OneTool, document).tool


def load_sandbox(written: str) -> SandboxTool:
    if not isinstance(tool := load_tool(written), SandboxTool):
        raise InputError("--tool: only the tasks of a `sandbox` have solutions to check.")
    return tool


def load_source(path: str, sets: Sequence[str]) -> Source:
    document = RawConfig({"path": path}, {(): path})
    for keys, value, origin in _assignments(sets):
        document.set(keys, value, origin)
    resolve_paths(document.values, Path.cwd(), Source)
    return _validate(Source, document)


def _validate(schema: type[S], document: RawConfig) -> S:
    try:
        return schema.model_validate(document.values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(detail, document) for detail in error.errors()[:10])) from None


def _explain(detail: ErrorDetails, document: RawConfig) -> str:
    keys = tuple(str(key) for key in detail["loc"] if key != "[key]")
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        keys = (*keys, cause.key)
    if cause is not None:
        message = str(cause)
    elif detail["type"] == "missing":
        message = "this key is required."
    else:
        wanted = "should be a mapping" if detail["type"] in ("model_type", "dict_type") else detail["msg"]
        message = f"{wanted.removeprefix('Input ')}, but is {detail['input']!r:.80}"
    return ": ".join(filter(None, [document.origin(keys), ".".join(keys), message]))
