"""Find the errors and doubtful settings in a recipe that show without the model's weights or the network."""

from pathlib import Path

from posttrain.data.read import unread_splits_note
from posttrain.plan.checkpoint_retention import check_reachable, checkpoints_to_keep, kept_by
from posttrain.plan.counts import check_planned_repeats, check_prepared_repeats, count_rows
from posttrain.plan.resources import base_context_length, dims_of
from posttrain.plan.training import check_decays, decays_of
from posttrain.recipe.branching import DIVERGED, stage_of_trial, trials
from posttrain.recipe.evaluation import Eval
from posttrain.recipe.generate import GENERATE
from posttrain.recipe.metric_checks import MetricCheck, parse_check
from posttrain.recipe.schema import Recipe, TinyBase
from posttrain.recipe.stages import Stage, read_stage
from posttrain.sizing.degrees import model_fault
from posttrain.sizing.dims import read_config
from posttrain.sizing.memory import quantized_bytes
from posttrain.store.results import Manifest
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError, suggest

PLACEHOLDER = "/path/to/"
COMMON_METRICS = {"grad_norm", "learning_rate", "seconds", "tokens_per_second", "mfu", "peak_memory_gib"}
EXPERT_METRICS = {"expert_load_max", "expert_load_spread", "experts_idle"}


def metric_names(stage: Stage, experts: bool = False) -> set[str]:
    trained, validated = stage.metrics, stage.validation_metrics
    if experts and not stage.megatron:
        trained, validated = trained | EXPERT_METRICS, validated | (set() if stage.rollouts else EXPERT_METRICS)
    return COMMON_METRICS | trained | {f"val_{name}" for name in validated if stage.validation != 0}


def _why_unmeasured(check: MetricCheck, stage: Stage, experts: bool) -> str | None:
    names, total, validating = metric_names(stage, experts), stage.steps, check.metric.startswith("val_")
    if check.metric not in names:
        return f"the stage has no metric '{check.metric}'. {suggest(check.metric, sorted(names))}"
    if total and check.step and check.step > total:
        return f"the stage has {total} updates."
    if total and check.step and validating and not stage.validates_at(check.step, total):
        return f"validation does not run at update {check.step}."
    if total and (wanted := check.first or check.last):
        between = range(stage.validate_from or stage.validate_every, total, stage.validate_every)
        if wanted > (count := len(between) + 1 if validating else total):
            return f"{check.metric} is measured {count} times."
    return None


def check_files_named(recipe: Recipe) -> None:
    """Refuse a shipped recipe that still has a placeholder where the user's own data belongs."""
    for name, stage in recipe.reading.items():
        for number, source in enumerate(stage.data):
            if source.label.startswith(PLACEHOLDER) and not Path(PLACEHOLDER).exists():
                key = f"{name}.data.{number}.{'documents' if source.documents else 'path'}"
                raise InputError(
                    f"stages.{name} trains on your own files, and {source.label} only marks their place. Name a file, "
                    f"a folder or a glob with `--set {key}=PATH`, or with `SET={key}=PATH` for make."
                )


def check_recipe(recipe: Recipe) -> None:
    check_model(recipe)
    for name, stage in recipe.trained_trials.items():
        if stage.steps:
            check_reachable(name, stage, checkpoints_to_keep(recipe, stage_of_trial(name)), stage.steps)
        check_decays(name, stage, decays_of(recipe, stage_of_trial(name)), None)
        counts = [count_rows(source, stage.rows) for source in stage.data]
        check_planned_repeats(name, stage, counts)
        if None not in counts and not any(source.token_share for source in stage.data):
            total = sum(filter(None, counts))
            _check_batch(name, stage, total - min(total, stage.validation_rows(total)))
    for source in (source for stage in recipe.generating.values() for source in stage.data):
        count_rows(source, "prompts")
    for task in (each for _, own in recipe.eval.every_task for each in [own, *own.second_sets.values()]):
        if task.row_kind:
            for source in task.data or []:
                count_rows(source, task.row_kind)


def check_model(recipe: Recipe, fetched: Path | None = None) -> None:
    """Check the recipe against its base. `fetched` is the base's folder in the store, for an unknown model."""
    context, dims = base_context_length(recipe, fetched), dims_of(recipe.model, fetched)
    # A model that is not fetched yet may have experts.
    experts = bool(dims.experts) if dims else not isinstance(recipe.model, TinyBase)
    if dims and dims.experts and recipe.quantize:
        raise InputError("quantize: bitsandbytes leaves stacked experts as they are, so it is for dense models.")
    if recipe.trained and not recipe.quantize and _is_stored_quantised(recipe, fetched):
        raise InputError(f"{recipe.model} holds quantised weights, which cannot be trained. Use the unquantised model.")
    for name, stage in recipe.trained_trials.items():
        if not experts and stage.router == "balanced":
            raise InputError(f"stages.{name}: the model has no experts to balance.")
        if problem := stage.length_error(context) or (dims and model_fault(dims, stage)):
            raise InputError(f"stages.{name}: {problem}")
        for sentence in stage.checks:
            if problem := _why_unmeasured(parse_check(sentence), stage, experts):
                raise InputError(f"stages.{name}.checks: '{sentence}' could never hold: {problem}")
    for name, generating in recipe.generating.items():
        own = dims_of(generating.model) if generating.model else dims
        if problem := generating.length_error(own.context if own else None if generating.model else context):
            raise InputError(f"stages.{name}: {problem}")
    for name, task in recipe.eval.every_task if recipe.modelling or not recipe.stages else []:
        task.check_context(name, context)


def _is_stored_quantised(recipe: Recipe, fetched: Path | None) -> bool:
    folder = Path(recipe.model) if isinstance(recipe.model, str) and recipe.model.startswith("/") else fetched
    return bool(folder and (folder / "config.json").is_file() and read_config(folder).get("quantization_config"))


def _check_batch(name: str, stage: Stage, examples: int) -> None:
    if stage.batch_size > examples:
        raise InputError(
            f"stages.{name}.batch_size is {stage.batch_size}, but only {examples} rows are left to train on. "
            "Lower batch_size or validation, or add data."
        )


def check_prepared(step: Step, manifest: Manifest) -> None:
    """Check a stored result against settings that are not in its step's key, such as the batch size."""
    if (reason := manifest.result.get(DIVERGED)) and not step.branch:
        raise InputError(
            f"{step.stage} has diverged with these settings, as a sweep's trial. {reason}. "
            f"Change them, or try again with --rerun {step.stage}."
        )
    if step.kind not in ("prepare", "sample") or step.settings["stage"]["kind"] == GENERATE:
        return
    written, rows = step.settings["stage"], manifest.result["train"]
    for name, (_, stage) in trials(step.stage, read_stage(written)).items():
        assert isinstance(stage, Stage)
        _check_batch(name, stage, rows)
        if step.kind == "prepare":
            check_prepared_repeats(name, stage, manifest.result)
        check_reachable(name, stage, kept_by(step), stage.update_count(rows))
        check_decays(name, stage, step.settings.get("decays", []), rows)
    if step.settings.get("must_validate") and not manifest.result["validation"]:
        raise InputError(f"stages.{step.stage}.sweep has no rows to choose by. Give `validation`, or eval.validation.")


def recipe_warnings(recipe: Recipe) -> list[str]:
    found = []
    if recipe.modelling and recipe.eval.tasks == Eval().tasks:
        found.append("The gates catch only a drop in short retrieval or stopping. Name what matters under eval.tasks.")
    if recipe.eval.validation and not any(stage.sweep for stage in recipe.stages.values()):
        found.append("No stage has a sweep, so nothing is scored on eval.validation.")
    if left_out := recipe.left_out:
        found.append(f"The export is the last stage, {recipe.exported}, and leaves out {', '.join(left_out)}.")
    for name, stage in recipe.trained_trials.items():
        found += [f"{name}: {warning}" for warning in stage.warnings]
        found += filter(None, (unread_splits_note(source.path, source.split) for source in stage.data if source.path))
    return found


def memory_floor(recipe: Recipe) -> dict[str, float]:
    """Return each stage's GiB before activations: fp32 weights, plus gradients and Adam's moments without LoRA."""
    if (dims := dims_of(recipe.model)) is None:
        return {}
    quantized = recipe.quantize and quantized_bytes(dims)
    held = {name: quantized or (4 if stage.lora else 16) * dims.parameters for name, stage in recipe.trained.items()}
    return {name: round(size / 2**30, 1) for name, size in held.items()}
