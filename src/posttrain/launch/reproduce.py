"""These functions run a recipe afresh with the code in a tag's images."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from posttrain.data.read import find_documents, find_files
from posttrain.images import registry
from posttrain.launch.runtime import Runtime
from posttrain.plan.graph import SourceResolver
from posttrain.plan.plan import Plan
from posttrain.recipe.load import read_recipe
from posttrain.recipe.paths import marked_paths
from posttrain.recipe.rewards import FUNCTION
from posttrain.recipe.schema import Recipe
from posttrain.recipe.site import Site
from posttrain.report.reproduction_diff import changed_files
from posttrain.rewards.user_code import paths_to_bind
from posttrain.store.results import Store
from posttrain.store.runs import RunLock
from posttrain.store.spec import Image, Step, check_format
from posttrain.utils.errors import InputError
from posttrain.utils.files import write_json

REPORT = "reproduction.json"


def images_used(lock: RunLock) -> list[Image]:
    """List the images that made the results. The lock's own are those of the last `run`, which may have made none."""
    latest = {image.sha256: image for image in lock.images.values()}
    named = [result["environment"]["image"] for result in lock.results.values()]
    return [latest.get(image["sha256"]) or Image.model_validate(image) for image in named if image]


def images_for(site: Site, tag: str | None, original: RunLock | None) -> dict[str, Image]:
    """Pull the images to reproduce with. The site's current images stay as they are."""
    used = original.images | {image.name: image for image in images_used(original)} if original else {}
    if tag is None and "train" not in used:
        raise InputError("Give TAG=, or --tag: there is no run in images to take them from.")
    if tag is None:
        return {name: registry.pull_recorded(site, image) for name, image in used.items()}
    flavors = {name: image.flavor for name, image in used.items()} or site.images
    return {image.name: image for image in registry.pull(site, flavors, tag)}


def reproduction_workdir(site: Site, name: str, images: dict[str, Image], what: str) -> Path:
    """Return an empty work folder, or that of this same reproduction if it was interrupted."""
    top = Path(site.workdir) / "reproductions"
    folders = (top / f"{name}-{images['train'].sha256[:8]}-{what[:8]}-{number}" for number in count(1))
    return next(folder for folder in folders if not (folder / REPORT).exists())


def recipe_from_lock(original: RunLock, workdir: Path, sets: list[str]) -> dict[str, Any]:
    """Return the lock's recipe unvalidated, since this posttrain may know keys that the image's does not."""
    write_json(workdir / "recipe.json", original.recipe)
    return read_recipe(str(workdir / "recipe.json"), sets).values


def _local_paths(recipe: dict[str, Any] | str) -> Iterator[str]:
    """List the files and folders that a recipe names, and the targets of any links among them."""
    for text, mark in marked_paths(recipe, Recipe):
        path = Path(found["path"] if mark.content == "code" and (found := FUNCTION.fullmatch(text)) else text)
        if path.is_absolute() and path.exists():
            yield from (str(path), str(path.resolve()))
            yield from paths_to_bind(path) if path.suffix == ".py" else []
            yield from (str(link.resolve()) for link in path.rglob("*") if link.is_symlink() and link.exists())
        elif path.is_absolute() and re.search(r"[*?[]", text):
            find = find_documents if mark.content == "documents" else find_files
            yield from (str(place) for file in find(text) for place in (file, file.resolve()))


def plan_in_image(runtime: Runtime, workdir: Path, recipe: dict[str, Any] | str, original: RunLock | None) -> Plan:
    """Plan the recipe with the image's code. A name means the recipe that the image carries."""
    results = [each["result"] for each in original.results.values()] if original else []
    images = {label: digest for result in results for label, digest in result.get("pins", {}).items()}
    SourceResolver(workdir).adopt((original.pins if original else {}) | images)
    request = json.dumps({"recipe": recipe, "workdir": str(workdir), "engine": runtime.default_eval_engine})
    answer = json.loads(runtime.query(["plan"], runtime.images["train"], request, _local_paths(recipe), online=True))
    check_format(answer, "The image's plan")
    steps = [Step.model_validate(step) for step in answer["steps"]]
    try:
        planned = Recipe.model_validate(answer["recipe"])
    except ValueError:
        raise InputError("The image's posttrain is newer than this one, which cannot launch it. Upgrade.") from None
    return Plan(planned, steps, steps, set(), set(), [], answer["pins"], {}, Store(workdir))


def refuse_changed_inputs(original: RunLock, again: RunLock) -> None:
    """Raise InputError if an input has changed. Call it after fetching, before anything is computed."""
    changed = []
    for step in again.steps:
        if step.fetches and step.name in original.results and step.name in again.results:
            settings, paths = step.settings, step.settings.get("paths", {})
            source = settings.get("path") or settings.get("hub") or settings.get("task") or step.name
            names = changed_files(step, original.results[step.name], again.results[step.name])
            changed += [paths.get(name) or paths.get(Path(name).name, source) for name in names]
    if changed:
        raise InputError(
            f"These inputs are not what the run read: {', '.join(dict.fromkeys(changed))}. "
            "Restore them, or name unchanged copies with --set."
        )


def limit_to_original(plan: Plan, original: RunLock | None) -> Plan:
    """Limit the plan to the steps that the original run finished."""
    if original is None or not original.results:
        return plan
    left_out = {step.name for step in original.steps} - original.results.keys()
    return replace(plan, wanted=[step for step in plan.steps if step.name not in left_out])
