"""The host runs `check` and `plan` inside an image, before anything is queued."""

import json
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from posttrain.plan.plan import make_plan
from posttrain.recipe.generate import read_data_stage
from posttrain.recipe.load import load_recipe
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.recipe.tasks import read_task
from posttrain.store.kinds import STEP_KINDS
from posttrain.store.spec import FORMAT, Spec, read_spec
from posttrain.train.metrics import load_callback
from posttrain.utils.errors import InputError
from posttrain.utils.files import write_json
from posttrain.utils.imports import resolve_heavy
from posttrain.worker.context import Context
from posttrain.worker.runner import check_revision


def check(specs: list[dict[str, Any]], sample: bool) -> None:
    """Check that this install can read and run the steps and, with `sample`, can use a sample of each stage's data."""
    for record in specs:
        spec = read_spec(record)
        check_revision(spec.step, STEP_KINDS)
        context, kind = Context.of(spec), STEP_KINDS[spec.step.kind]
        try:
            if "stage" in context.settings:
                _check_readable(read_data_stage, context.settings["stage"])
            if spec.step.kind in STAGE_KINDS or spec.step.needs.vllm_image:
                _check_libraries(context, spec)
            if kind.preflight and (sample or kind.quick_preflight):
                for warning in resolve_heavy(kind.preflight)(context) or []:
                    print(f"Warning: {spec.step.name}:", *warning.splitlines())
        except InputError as error:
            raise InputError(f"{spec.step.name}: {error}") from None


def check_tasks(context: Context) -> None:
    for task in context.settings["tasks"].values():
        _check_readable(read_task, task)


def _check_readable(read: Callable[[Any], object], settings: dict[str, Any]) -> None:
    try:
        read(settings)
    except (ValidationError, KeyError) as error:
        raise InputError(f"The image cannot read this step's settings. Build it again.\n{error}") from None


def _check_libraries(context: Context, spec: Spec) -> None:
    """Check the optional libraries that a step needs. This may load torch, which most checks can do without."""
    stage = context.stage if spec.step.kind in STAGE_KINDS else None
    if stage and stage.quantize and not find_spec("bitsandbytes"):
        raise InputError("`quantize` needs bitsandbytes, which this image or install lacks. Build or install it again.")
    if stage and stage.callback:
        load_callback(stage.callback)
    if lacking := [name for name in (stage.report_to if stage else []) if not find_spec(name)]:
        raise InputError(f"report_to needs {lacking[0]}, which this image or install lacks. Build or install it again.")
    if spec.step.needs.vllm_image:
        base = next(step for step in context.run.read_lock().steps if step.name in ("base.fetch", "base.pretrain"))
        folder = context.run.store.folder(base.id) / "model"
        fetched = [name for name, id in spec.step.inputs.items() if id.startswith("fetch_model")]
        served = [context.inputs[name] / "model" for name in fetched if name.startswith("reward/")]
        if stage is None and spec.step.needs.vllm:
            # A stage's model is not there yet, and has the base's architecture.
            own = context.inputs.get("model", folder) / "model"
            served.append(own if own.exists() else folder)
        resolve_heavy("posttrain.steps.models:check_engines")(stage, folder, served)


def plan(recipe: str | dict[str, Any], workdir: str, engine: str) -> None:
    """Print the image's own plan, so that a reproduction has the image's steps and not the checkout's."""
    if isinstance(recipe, dict):
        write_json(Path(workdir, "recipe.json"), recipe)
        recipe = str(Path(workdir, "recipe.json"))
    made = make_plan(load_recipe(recipe).with_eval_engine(engine), Path(workdir), online=True)
    steps = [step.model_dump() for step in made.steps]
    settings = made.recipe.dump(exclude_none=True)
    print(json.dumps({"format": FORMAT, "recipe": settings, "steps": steps, "pins": made.pins}))
