"""These commands write, plan and run a recipe: `init`, `plan`, `run` and `eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from posttrain.cli import common
from posttrain.launch import slurm, submit
from posttrain.launch.progress import console
from posttrain.launch.runtime import Runtime, expected_runtime, image_names, open_runtime
from posttrain.launch.start import launch, plan_on
from posttrain.launch.submit import job_script, new_folders
from posttrain.plan.cautions import cost_warnings, fit_warnings, mix_warnings, replacement_warnings
from posttrain.plan.checks import memory_floor
from posttrain.plan.disk import estimate_disk
from posttrain.plan.estimates import estimate, layout_lines
from posttrain.plan.eval_estimates import estimate_evaluation
from posttrain.plan.fit import check_fit
from posttrain.plan.plan import Plan
from posttrain.plan.reuse import Reuse, recompute_reasons, reuse_lines
from posttrain.plan.task_images import count_task_images, image_line
from posttrain.recipe.load import load_evaluation, load_recipe
from posttrain.report.page.write import refresh_report
from posttrain.report.status import examples_line, run_status
from posttrain.report.tables import estimates_table, evaluation_table, planned_jobs_table, table
from posttrain.store.jobs import Job
from posttrain.store.results import Store
from posttrain.store.retention import copies_of
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.errors import GateError, InputError, PosttrainError
from posttrain.utils.files import write_text

STARTER = Path(__file__).with_name("starter.yaml")


def init(file: Annotated[Path, Argument(help="Where to write it.")] = Path("recipe.yaml")) -> None:
    """Write a commented starter recipe."""
    target = file / "recipe.yaml" if file.is_dir() else file
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("x", encoding="utf-8") as recipe:
            recipe.write(STARTER.read_text(encoding="utf-8"))
    except FileExistsError:
        raise InputError(f"{target} exists already. Name another file.") from None
    print(f"Wrote {target}. Point its `data` at your files, then check it with `posttrain plan {target}`.")


def plan(
    recipe: common.RecipeArgument,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    until: common.UntilOption = None,
    rerun: common.RerunOption = None,
    smoke: common.SmokeOption = False,
    dev: common.DevOption = False,
    scripts: Annotated[Path | None, Option(metavar="DIR", help="Writes the job scripts there.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Check a recipe, and show what a run would compute and reuse. Needs no network."""
    sets = common.assignments(repeated, joined)
    where = common.open_site(site, workdir, sets, account, flavor, needs=("workdir", "image_dir") if scripts else ())
    loaded = load_recipe(recipe, sets)
    runtime = expected_runtime(where, dev, image_names(loaded))
    made = plan_on(runtime, loaded, until, rerun, smoke)
    run = Run(Store(Path(where.workdir)), made.recipe.name)
    jobs = submit.jobs_for(submit.outstanding_steps(made), made, runtime, run) if where.cluster else []
    if scripts:
        _write_scripts(jobs, runtime.with_judge_keys(made.recipe.secret_variables), run, scripts)
    to_run, memory = made.pending, memory_floor(made.recipe)
    reuse, disk = made.reuse, estimate_disk(made, to_run, run.store)
    corrected = recompute_reasons(made.wanted, reuse, run)
    made.warnings.extend(filter(None, [runtime.missing_requirement(to_run), disk.warning]))
    if not where.cluster:
        check_fit(to_run, None, where)
    submitted = [step for step in to_run if not (where.cluster and step.id in reuse.unless_changed)]
    estimates = estimate(submitted, made.dims, where, run.store)
    scoring = estimate_evaluation(made, submitted, where)
    made.warnings.extend(
        [*fit_warnings(made, where, run.store), *cost_warnings(made.recipe, estimates, scoring, where)]
    )
    made.warnings.extend([*mix_warnings(made.recipe), *replacement_warnings(made, run)])
    unresolved = [f"{hub}@{revision}" for _, hub, revision in sorted(made.unresolved)]
    examples = {name: task.worked_examples for name, task in made.recipe.eval.every_task if task.worked_examples}
    images = count_task_images(made)
    if as_json:
        steps = [_step_json(step, reuse) | {"correction": corrected.get(step.id)} for step in made.wanted]
        facts = {"name": made.recipe.name, "site": where.name, "workdir": where.workdir, "steps": steps}
        more: dict[str, Any] = {"warnings": made.warnings, "unresolved": unresolved, "memory_floor_gib": memory}
        more |= {"estimates": list(map(asdict, estimates)), "disk": asdict(disk)}
        more |= {"evaluation": list(map(asdict, scoring)), "worked_examples": examples, "task_images": images}
        asked = [job.model_dump(exclude={"segments"}) | {"steps": [step.name for step in job.steps]} for job in jobs]
        print(json.dumps(facts | more | {"jobs": asked, "recipe": made.recipe.dump(exclude_none=True)}, indent=1))
        return
    print(f"Run '{made.recipe.name}' on the site '{where.name}', in {where.workdir}")
    rows = [[step.name, step.key[:12], reuse.action(step)] for step in made.wanted]
    common.output.print(table(["step", "key", "action"], rows))
    for line in reuse_lines(made.wanted, reuse, corrected, bool(where.cluster)):
        print(line)
    if jobs:
        common.output.print(planned_jobs_table(jobs))
    if estimates:
        common.output.print(estimates_table(list(map(asdict, estimates))))
    for line in layout_lines(estimates):
        print(line)
    if scoring:
        common.output.print(evaluation_table(list(map(asdict, scoring))))
    if examples:
        print(examples_line(examples))
    for entry in images:
        print(image_line(entry))
    print(disk.summary)
    if unresolved:
        print(f"Keys are provisional until `run` looks up the revision of {', '.join(unresolved)}.")
    for warning in made.warnings:
        print(f"Warning: {warning}")


def _step_json(step: Step, reuse: Reuse) -> dict[str, Any]:
    facts = step.model_dump(exclude={"settings", "keyed_by", "adopt_only"})
    facts |= {"id": step.id, "action": reuse.action(step)}
    return facts | {"reused": step.id in reuse.certain, "reused_unless_changed": reuse.unless_changed.get(step.id, [])}


def _write_scripts(jobs: list[Job], runtime: Runtime, run: Run, target: Path) -> None:
    if runtime.site.cluster is None:
        raise InputError(f"--scripts: the site '{runtime.site.name}' has no scheduler. Try --site lumi.")
    for job, folder in zip(jobs, new_folders(run.folder / "jobs", jobs), strict=True):
        write_text(target / f"{folder.folder.name}.sbatch", job_script(job, folder, runtime))


def run(
    recipe: common.RecipeArgument,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    until: common.UntilOption = None,
    rerun: common.RerunOption = None,
    override: common.OverrideOption = None,
    reason: common.ReasonOption = "",
    smoke: common.SmokeOption = False,
    dev: common.DevOption = False,
    wait: common.WaitOption = False,
) -> None:
    """Run or submit a recipe. Run again, it reuses what is finished and resumes what is not."""
    sets = common.assignments(repeated, joined)
    where = common.open_site(site, workdir, sets, account, flavor)
    loaded = load_recipe(recipe, sets)
    runtime = open_runtime(where, dev, image_names(loaded))
    run_plan(plan_on(runtime, loaded, until, rerun, smoke, online=True), runtime, override or [], reason, wait)


def run_plan(plan: Plan, runtime: Runtime, overrides: list[str], reason: str, wait: bool) -> None:
    where = runtime.site
    this = Run(Store(Path(where.workdir)), plan.recipe.name)
    try:
        launch(plan, runtime, this, overrides, reason, wait)
    except KeyboardInterrupt:
        left = "Jobs that were submitted go on" if where.cluster else "Finished steps and checkpoints are kept"
        console.print(f"Interrupted. {left}, and the same command resumes.")
        raise
    except GateError:
        _print_outcome(this)
        raise
    except PosttrainError:
        refresh_report(this)
        raise
    if where.cluster and any(each.active for each in slurm.relevant_jobs(this)):
        print(f"Submitted. `posttrain status {this.name}` follows it, and `posttrain cancel {this.name}` stops it.")
    else:
        _print_outcome(this)


def _print_outcome(this: Run) -> None:
    if copies := [copy.name for copy in copies_of(this)]:
        names = ", ".join(copies)
        print(f"Earlier models of this run are in {names}. See `posttrain compare {copies[-1]} {this.name}`.")
    if report := refresh_report(this):
        print(f"Report: {report}")
    common.print_results(this, run_status(this))


def evaluate(
    model: Annotated[str, Argument(help="A model folder or a Hub id.")],
    suite: Annotated[list[str] | None, Option(help="A shipped suite, such as maths. Repeatable.")] = None,
    full: Annotated[bool, Option("--full", help="The suites' release size.")] = False,
    repeated: common.SetOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    wait: common.WaitOption = False,
) -> None:
    """Score any model, on suites or on tasks such as --set 'eval.tasks.gsm8k={limit: 100}'."""
    where = common.open_site(site, workdir, repeated, account, flavor)
    named = str(Path(model).absolute()) if Path(model).is_dir() else model
    loaded = load_evaluation(named, suite or [], full, repeated or [])
    runtime = open_runtime(where, names=image_names(loaded))
    run_plan(plan_on(runtime, loaded, None, None, False, online=True), runtime, [], "", wait)
