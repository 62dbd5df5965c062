"""Refuse or warn about a whole plan that would waste GPU time or replace results."""

from collections.abc import Iterator

from posttrain.plan.checks import check_model, check_prepared
from posttrain.plan.counts import is_uncounted
from posttrain.plan.estimates import Estimate
from posttrain.plan.eval_estimates import SECOND_LOOKS, EvalEstimate
from posttrain.plan.frozen import check_frozen_models
from posttrain.plan.plan import Plan
from posttrain.plan.resources import devices_for, frozen_model_dims, stage_of
from posttrain.recipe.schema import Recipe, TinyBase
from posttrain.recipe.site import Site
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.sizing.placement import learners_of
from posttrain.store.results import Store
from posttrain.store.retention import superseded_models
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError

LONG_DAYS = 7


def check_models(plan: Plan) -> None:
    """Check what shows in the models' own files, as far as those are at hand."""
    check_model(plan.recipe, plan.store.folder(plan.base.id) / "model")
    check_frozen_models(plan.wanted, plan.base, plan.recipe.model, plan.store)


def check_plan(plan: Plan, store: Store) -> None:
    """Refuse a plan that cannot work. A reproduction skips this, since its recipe may predate these rules."""
    check_models(plan)
    if any(step.kind == "export" for step in plan.wanted):
        _check_export(plan.recipe)
    pending = {step.id for step in plan.pending}
    for step in plan.wanted:
        if step.id not in pending and (manifest := store.manifest(step.id)):
            check_prepared(step, manifest)


def _check_export(recipe: Recipe) -> None:
    """Refuse a default export that leaves out stages, unless all are forks of the same stage as the last."""
    last, left_out = recipe.exported, recipe.left_out
    alternatives = all(
        last and recipe.continues(last) and recipe.continues(name) and recipe.parent(name) == recipe.parent(last)
        for name in left_out
    )
    if not alternatives:
        raise InputError(
            f"The export would be the last stage, {last}, which leaves out {', '.join(left_out)}. Say which model is "
            f"meant with export.stage, as in `--set export.stage={left_out[-1]}` or `--set export.stage={last}`. "
            "`export: false` exports none."
        )


def _idle_warnings(plan: Plan, site: Site) -> Iterator[str]:
    for step in (step for step in plan.pending if step.kind in STAGE_KINDS and "smoke" not in plan.mode):
        stage = stage_of(step)
        samplers = learners_of(None, stage, devices_for(step, site)).count if stage.rollouts and stage.sharded else 0
        if stage.batch_size < samplers:
            yield (
                f"{step.stage} samples on {samplers} devices, and its batch_size is {stage.batch_size}. Each prompt "
                "goes to one device, so the others would wait. Raise batch_size, or lower resources.devices."
            )


def fit_warnings(plan: Plan, site: Site, store: Store) -> Iterator[str]:
    yield from _idle_warnings(plan, site)
    for step in plan.wanted:
        for name in (name for name, shape in frozen_model_dims(step, store).items() if shape is None):
            yield (
                f"The size of {step.stage}'s {name} is unknown, so the estimates of memory and time leave it out. "
                "`--until fetch` fetches its config."
            )
    model = plan.recipe.model
    if isinstance(model, TinyBase) or plan.dims or not any(step.kind in STAGE_KINDS for step in plan.wanted):
        return
    unchecked = f"The fit of {model} in memory is unchecked, and its time is not estimated"
    if model.startswith("/") or store.manifest(plan.base.id):
        yield f"{unchecked}: its config.json names its sizes in an unknown way. Try SMOKE=1, or --smoke, first."
    else:
        queue = ", and checks the fit before it submits a job" if site.cluster else ""
        yield f"{unchecked}: its config is not fetched yet. `run` fetches it{queue}. `--until fetch` only fetches."


def cost_warnings(
    recipe: Recipe, estimates: list[Estimate], evaluation: list[EvalEstimate], site: Site
) -> Iterator[str]:
    if (recipe.eval.resources.tensor_parallel or 1) > 1:
        shared = (name for name, task in recipe.eval.every_task if task.questions_at(2**20) > 1)
        for name in dict.fromkeys(shared):
            yield f"With tensor_parallel, {name} reads a document again for each question. Give it `questions: 1`."
    for each in estimates:
        stage = recipe.trained_trials[each.stage]
        if each.hours and each.hours > 24 * LONG_DAYS:
            slow = stage.rollouts and not (stage.rollouts.uses_vllm or stage.rollouts.by_group)
            way = "`engine: vllm` samples faster" if slow else "Give it more `resources`, or train less"
            devices = "one device" if each.devices == 1 else f"{each.devices} devices"
            yield f"{each.stage} would take about {each.hours / 24:,.0f} days on {devices}. {way}."
    total = sum(each.gpu_hours or 0 for each in estimates)
    total += sum(each.gpu_hours or 0 for each in evaluation if each.name != SECOND_LOOKS)
    if site.max_gpu_hours and total > site.max_gpu_hours:
        yield (
            f"Training and evaluation would take about {total:,.0f} GPU-hours, and max_gpu_hours is "
            f"{site.max_gpu_hours:g}, so the run would stop before its end."
        )


def mix_warnings(recipe: Recipe) -> Iterator[str]:
    for name, stage in recipe.trained.items():
        mixed = any(source.weight or source.token_share for source in stage.data)
        if unknown := [source.label for source in stage.data if mixed and is_uncounted(source)]:
            yield (
                f"How often {name} repeats its rows is unchecked, since the size of {', '.join(unknown)} is not known "
                "yet. It is checked once the data is prepared, before a GPU is used."
            )


def replacement_warnings(plan: Plan, run: Run) -> Iterator[str]:
    for each in superseded_models(run, plan.steps, plan.rerun):
        yield f"This may replace finished models of the run '{each.name}', so `run` first keeps them in a copy of it."
