"""Shrink a recipe to a smoke run, whose few updates show whether the real run would start and fit."""

from typing import Any

from posttrain.plan.resources import KNOWN_DIMS
from posttrain.recipe.branching import split_checkpoint
from posttrain.recipe.generate import GENERATE
from posttrain.recipe.merge import is_external
from posttrain.recipe.schema import Recipe, TinyBase
from posttrain.recipe.stages import CONTINUED
from posttrain.store.results import Store
from posttrain.store.runs import RUNS, Run
from posttrain.store.spec import Image

SUFFIX = "-smoke"
UPDATES = 2
ITEMS, TASKS = 2, 6
# A barely trained model never stops, and would spend the job's time on an evaluation's longest replies.
REPLY_TOKENS = 64
SMALL = [name for name, shape in KNOWN_DIMS.items() if shape.parameters < 500_000_000]


def smoke_recipe(recipe: Recipe) -> Recipe:
    """Return a short recipe with the same lengths and resources. No score fails its gates, as few items are scored."""
    values = recipe.dump(exclude_none=True)
    values["name"] = recipe.name[: 80 - len(SUFFIX)] + SUFFIX
    if isinstance(recipe.model, TinyBase):
        values["model"]["steps"] = UPDATES
    for name, stage in values["stages"].items():
        changes = {"merge": _small_merge, GENERATE: _few_rows}.get(stage["kind"], _short_training)(stage)
        changes |= {"from": _first_checkpoint(stage["from"])} if "from" in stage else {}
        sweep = {key: tried for key, tried in stage["sweep"].items() if key not in changes}
        values["stages"][name] = stage | changes | {"sweep": sweep} | _few_images(stage)
    for task in (task for group in ("tasks", "release", "validation") for task in values["eval"][group].values()):
        task |= {"limit": ITEMS, "min": None} | _few_images(task)
        task["max_new_tokens"] = min(task.get("max_new_tokens", REPLY_TOKENS), REPLY_TOKENS)
    for task in values["eval"]["tasks"].values():
        task |= {"tolerance": 1, "second_limit": min(task.get("second_limit", ITEMS), ITEMS)}
    values["gates"] = {"tolerance": 1}
    return Recipe.model_validate(values)


def _few_images(owner: dict[str, Any]) -> dict[str, Any]:
    """Read only a few of a sandbox's tasks, since each may need an image of its own."""
    if not any(tool["kind"] == "sandbox" for tool in owner.get("tools", [])):
        return {}
    return {"data": [source | {"limit": min(source.get("limit", TASKS), TASKS)} for source in owner["data"]]}


def _few_rows(stage: dict[str, Any]) -> dict[str, Any]:
    """Lift the limits on lost rows, since a smoke run reads too few to judge by."""
    return {"max_dropped": 1, "max_too_long": 1, "max_removed": 1}


def _short_training(stage: dict[str, Any]) -> dict[str, Any]:
    changes = _few_rows(stage) | {"steps": UPDATES, "epochs": None, "save_every": 1, "validation": 1}
    changes |= {"keep_every": None, "evaluate_checkpoints": False, "validate_from": 0}
    batch_size = min(stage["batch_size"], 2 if stage.get("rewards") or stage.get("replies") == "sampled" else 8)
    changes |= {"refill": min(1, stage["refill"])} if "refill" in stage else {}
    schedule = {"schedule": "constant"} if stage["schedule"] == CONTINUED else {}
    return changes | schedule | {"checks": [], "batch_size": batch_size}


def _first_checkpoint(model: str) -> str:
    return model if is_external(model) or "@" not in model else f"{split_checkpoint(model)[0]}@1"


def _small_merge(stage: dict[str, Any]) -> dict[str, Any]:
    """Adapt a merge to stages of two updates. External folders are merged as in the real run."""
    models = stage.get("of", [])
    changes: dict[str, Any] = {"of": [_first_checkpoint(model) for model in models]} if models else {}
    changes |= {"anchor": _first_checkpoint(stage["anchor"])} if "anchor" in stage else {}
    if {"steps", "last"} & {*stage, *stage["sweep"]} and not any(map(is_external, models)):
        changes |= {"steps": f"1:{UPDATES}:1", "last": None, "every": None, "weights": "uniform"}
    return changes


def smoke_mode(recipe: Recipe, site: str, images: dict[str, Image]) -> dict[str, Any]:
    """Return what a smoke run adds to its keys, since a setting that changes no result can still make a run fail."""
    return {"smoke": [site, _checksums(images), recipe.dump(exclude_none=True)]}


def _checksums(images: dict[str, Image]) -> dict[str, str]:
    return {name: image.sha256 for name, image in images.items()}


def smoke_warning(recipe: Recipe, store: Store, site: str, images: dict[str, Image]) -> str | None:
    if isinstance(recipe.model, TinyBase) or recipe.model.partition("@")[0] in SMALL:
        return None
    for path in store.workdir.glob(f"{RUNS}{SUFFIX}/run.lock"):
        lock = Run(store, path.parent.name).read_lock()
        same = lock.smoke and not lock.dev and lock.site == site and _checksums(lock.images) == _checksums(images)
        if same and len(lock.results) == len(lock.steps):
            return None
    return f"No smoke run has passed with these images on the site '{site}'. Try SMOKE=1, or --smoke, first."
