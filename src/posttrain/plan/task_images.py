"""Count the images that sandboxes need, as far as that is known before their tasks are fetched."""

from pathlib import Path
from typing import Any

from posttrain.data import toy
from posttrain.data.formats.json_rows import SUFFIXES as JSON
from posttrain.data.raw import RawRow
from posttrain.data.read import find_files, read_local
from posttrain.plan.plan import Plan
from posttrain.recipe.site import Site
from posttrain.recipe.source import Source
from posttrain.recipe.tools import SandboxTool
from posttrain.store.sandboxes import IMAGE_FOLDER
from posttrain.store.spec import Step
from posttrain.tools.sandbox.formats import task_filter
from posttrain.utils.errors import InputError


def count_task_images(plan: Plan) -> list[dict[str, Any]]:
    """Return each step's `images` and their `bytes`, each of which is None while it is unknown."""
    found: dict[str, dict[str, Any]] = {}
    for step in (step for step in plan.wanted if step.kind == "fetch_images"):
        known = manifest.result if (manifest := plan.store.manifest(step.id)) else {"images": _count(step)}
        found.setdefault(step.id, {"step": step.name, "images": known["images"], "bytes": known.get("bytes")})
    return list(found.values())


def _count(step: Step) -> int | None:
    tool, names = SandboxTool.model_validate(step.settings["tool"]), set()
    for source in map(Source.model_validate, step.settings["sources"]):
        if source.generated:
            rows: Any = (RawRow(source.label, row) for row in toy.rows(source.generated))
        elif source.path and all(path.suffix in (*JSON, ".toml") for path in find_files(source.path, source.split)):
            rows = read_local(source)
        else:
            return None
        tasks = task_filter(tool, source).kept(rows)
        names |= {task.image_key if task.build else task.image_under(tool) for _, task in tasks}
    return len(names)


def image_line(entry: dict[str, Any]) -> str:
    if entry["images"] is None:
        return f"{entry['step']}: each task may have an image of its own. `--until fetch` fetches and counts them."
    size = "not fetched yet" if entry["bytes"] is None else f"{entry['bytes'] / 2**30:.2f} GiB"
    return f"{entry['step']}: {entry['images']} task images, {size}."


def check_task_images(plan: Plan, site: Site) -> None:
    """Refuse to start if an image that was fetched is gone, which only a job on GPUs would otherwise find."""
    for step in (step for step in plan.wanted if step.kind == "fetch_images"):
        files = manifest.result["files"] if (manifest := plan.store.manifest(step.id)) else []
        if missing := [path for name in files if not (path := Path(site.image_dir, IMAGE_FOLDER, name)).is_file()]:
            raise InputError(f"The task image {missing[0]} is gone. Fetch it again with --rerun {step.name}.")
