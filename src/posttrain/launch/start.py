"""These functions check the environment, plan a recipe for a site, and start the run there."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.launch import slurm, submit
from posttrain.launch.local import LocalExecutor, report_step
from posttrain.launch.progress import console, warn
from posttrain.launch.runtime import Runtime
from posttrain.plan.cautions import check_models, check_plan, cost_warnings, fit_warnings
from posttrain.plan.disk import estimate_disk
from posttrain.plan.estimates import estimate
from posttrain.plan.eval_estimates import estimate_evaluation
from posttrain.plan.fit import check_fit
from posttrain.plan.frozen import check_frozen_models
from posttrain.plan.plan import Plan, make_plan, reusable_steps
from posttrain.plan.reuse import recompute_reasons, reuse_lines
from posttrain.plan.smoke import smoke_mode, smoke_recipe, smoke_warning
from posttrain.plan.task_images import check_task_images
from posttrain.recipe.schema import Recipe
from posttrain.redaction.secrets import ADDRESS_NAME
from posttrain.report.page.write import refresh_report
from posttrain.store import coordination
from posttrain.store.jobs import cap_violation, set_cap
from posttrain.store.results import Manifest
from posttrain.store.retention import preserve
from posttrain.store.runs import Run, RunLock
from posttrain.store.spec import Step
from posttrain.utils import shipped
from posttrain.utils.errors import GateError, InputError, PosttrainError

SLOW_EVALUATION = "Without the eval image, evaluation uses transformers and takes far longer. Try `make image-eval`."
WEB = ("http", "https")
PROXIES = (*WEB, "socks5", "socks5h")
WITHOUT_LOGIN = re.compile(r"(\w+://)?[\w.-]*(:\d+)?/?")


def plan_on(
    runtime: Runtime, recipe: Recipe, until: str | None, rerun: list[str] | None, smoke: bool, online: bool = False
) -> Plan:
    """Make and check the plan for this runtime, whose images decide the evaluation engine and some warnings."""
    site = runtime.site
    mode: dict[str, Any] = {"dev": True} if runtime.dev else {}
    slow = not recipe.eval.engine and recipe.with_eval_engine("vllm").eval.engine == "vllm" and runtime.lacks_eval_image
    recipe = recipe.with_eval_engine(runtime.default_eval_engine)
    if smoke:
        recipe = smoke_recipe(recipe)
        mode |= smoke_mode(recipe, site.name, runtime.images)
    plan = make_plan(recipe, Path(site.workdir), until, rerun or [], online, mode)
    check_plan(plan, plan.store)
    _check_megatron(plan, runtime)
    large = site.cluster and recipe.modelling and not smoke and until != "fetch"
    untried = smoke_warning(recipe, plan.store, site.name, runtime.images) if large else None
    plan.warnings.extend([*stale_image_warnings(runtime), *filter(None, [untried, SLOW_EVALUATION * slow])])
    return plan


def _check_megatron(plan: Plan, runtime: Runtime) -> None:
    for step in plan.wanted:
        if step.needs.verl and "megatron" in step.settings["stage"]["verl"]:
            check_fit([step], plan.dims, runtime.site)
            if not runtime.has_megatron(step):
                raise InputError(
                    f"stages.{step.stage}.verl.megatron needs Megatron-Core, which this image or install lacks. "
                    "Build the image again with `make image-vllm`, or install the `verl` extra."
                )


def run_plan(plan: Plan, runtime: Runtime, overrides: list[str], reason: str, wait: bool) -> Run:
    """Launch the plan as the run that its recipe names. Its report is written however it ends."""
    run = Run(plan.store, plan.recipe.name)
    try:
        launch(plan, runtime, run, overrides, reason, wait)
    except KeyboardInterrupt:
        left = "Jobs that were submitted go on" if runtime.site.cluster else "Finished steps and checkpoints are kept"
        console.print(f"Interrupted. {left}, and the same command resumes.")
        raise
    except PosttrainError as error:
        refresh_report(run)
        if isinstance(error, GateError):
            error.folder = run.folder
        raise
    refresh_report(run)
    return run


def launch(plan: Plan, runtime: Runtime, run: Run, overrides: list[str], reason: str, wait: bool) -> None:
    """Announce the run and its warnings, and start it. With `wait`, it follows the Slurm jobs to their end."""
    images = "".join(f", {name} image {image.flavor} {image.sha256[:12]}" for name, image in runtime.images.items())
    console.print(f"Running '{run.name}' in {run.store.workdir}{images}{', in dev mode' if runtime.dev else ''}")
    warn(*plan.warnings, estimate_disk(plan, plan.pending, run.store).warning)
    start(plan, runtime, run, overrides, reason)
    if wait and runtime.site.cluster:
        console.print("Waiting. Ctrl-C leaves the jobs running.")
        slurm.wait(run)
        slurm.raise_failure(run, plan.wanted)


def start(plan: Plan, runtime: Runtime, run: Run, overrides: Sequence[str] = (), reason: str = "") -> None:
    """Start the run. Locally this returns when the run is over, and on Slurm when it is submitted."""
    busy = f"The run '{run.name}' is already going. `posttrain status {run.name}` shows how far it is."
    _require_keys(plan, runtime)
    if missing := runtime.missing_requirement(submit.outstanding_steps(plan)):
        raise InputError(missing)
    runtime = runtime.with_secrets(plan.recipe.secret_variables)
    with coordination.hold(run.lock_file, busy):
        gates = [_failed_gate(plan, run, stage) for stage in overrides]
        if runtime.site.cluster:
            submit.jobs_for(submit.outstanding_steps(plan), plan, runtime, run)
            slurm.list_queue([run.name])  # Away from the cluster, this fails before anything is downloaded.
            submit.refuse_conflicts(plan, run, submit.live_jobs(plan, run))
        elif slurm.is_installed() and any(each.active for each in slurm.job_states(run)):
            raise InputError(busy)
        for replaced, copy in preserve(run, plan.steps, plan.rerun).items():
            warn(
                f"this may replace finished models of the run '{replaced.name}'. They are kept, with their "
                f"scores and any export, as the run '{copy.name}'."
            )
        reasons = recompute_reasons(plan.wanted, plan.reuse, run)  # The lock must still hold the earlier steps.
        for line in reuse_lines(plan.wanted, plan.reuse, reasons, bool(runtime.site.cluster)):
            console.print(line)
        run.write_lock(_lock(plan, runtime))
        for gate in gates:
            run.override(gate, reason)
        plan = plan.refreshed()  # Only now does the run's lock keep `clean` from removing its results.
        _adopt(plan, run)
        run.record()
        if runtime.site.cluster:
            _start_on_slurm(plan, runtime, run)
            return
        check_fit(steps := submit.outstanding_steps(plan), None, runtime.site)
        _warn_of_cost(plan, steps, runtime, run)
        # A native install reads its own specs, but may lack an engine, and a user's file may not load.
        to_check = [step for step in steps if step.reads or step.needs.vllm_image or plan.recipe.quantize]
        _preflight(plan.wanted if runtime.images else to_check, runtime, run, sample=False)
        fetching = [step for step in plan.wanted if step.fetches]
        LocalExecutor(fetching, runtime, run).execute(plan.rerun)
        check_frozen_models(plan.wanted, plan.base, plan.recipe.model, plan.store)
        check_task_images(plan, runtime.site)
        LocalExecutor([step for step in plan.wanted if not step.fetches], runtime, run).execute(plan.rerun)


def _warn_of_cost(plan: Plan, steps: list[Step], runtime: Runtime, run: Run) -> None:
    site, likely_reused = runtime.site, plan.reuse.unless_changed
    computed = [step for step in steps if step.id not in likely_reused]
    estimates, scoring = estimate(computed, plan.dims, site, run.store), estimate_evaluation(plan, computed, site)
    unchecked = fit_warnings(plan, site, run.store) if site.cluster else []
    warn(*unchecked, *cost_warnings(plan.recipe, estimates, scoring, site))


def _adopt(plan: Plan, run: Run) -> None:
    """Adopt the stored results that are known to be equal."""
    for step in (step for step in plan.wanted if step.id in plan.reuse.equal):
        with coordination.hold(run.store.lock(step.id)):
            if not run.store.is_current(step):
                run.store.adopt(step, plan.reuse.equal[step.id])


def _require_keys(plan: Plan, runtime: Runtime) -> None:
    for judge in plan.recipe.judges:
        if judge.key_variable in runtime.site.env:
            raise InputError(f"A site's env is written into job scripts. Export {judge.key_variable} in your shell.")
    for step in plan.pending:
        for judge in plan.recipe.judges_of(step.stage, step.kind):
            if judge.needs_key and not os.environ.get(judge.key_variable, "").strip():
                raise InputError(f"{step.name}: the judge '{judge.label}' needs a key. Export {judge.key_variable}.")


def stale_image_warnings(runtime: Runtime) -> list[str]:
    return [
        f"The {name} image holds other code than this posttrain, and its code is what runs. Rebuild it, or use DEV=1."
        for name, image in runtime.images.items()
        if not runtime.dev and image.sha256 and image.labels.get("posttrain.source") != shipped.source_hash()
    ]


def _lock(plan: Plan, runtime: Runtime) -> RunLock:
    return RunLock(
        recipe=plan.recipe.dump(exclude_none=True),
        site=runtime.site.name,
        steps=plan.steps,
        pins=plan.pins,
        images=runtime.images,
        smoke="smoke" in plan.mode,
        dev=runtime.dev,
    )


def _start_on_slurm(plan: Plan, runtime: Runtime, run: Run) -> None:
    LocalExecutor([step for step in plan.wanted if step.fetches], runtime, run).execute(plan.rerun)
    plan = plan.refreshed()
    steps = submit.outstanding_steps(plan)
    for step in plan.wanted:
        if not step.fetches and step.id not in {each.id for each in steps}:
            report_step(run, step, "reused")
    # Only now has the config of every base model been downloaded.
    check_models(plan)
    check_task_images(plan, runtime.site)
    check_fit(steps, plan.dims, runtime.site)
    _warn_of_cost(plan, steps, runtime, run)
    set_cap(run, runtime.site.max_gpu_hours)
    if steps and (violation := cap_violation(run)):
        raise InputError(violation)
    queued = {step.id for each in submit.live_jobs(plan, run) for step in each.job.steps}
    _preflight([step for step in steps if step.id not in queued], runtime, run, sample=True)

    def reset_work() -> None:
        for step in fresh:
            work = run.store.work(step.id)
            work.start_over() if step.id in plan.rerun else work.delete_notes("error")
        run.record()

    # Runs share steps, so only one at a time may look at the queue and add to it.
    with coordination.hold(run.store.lock("submitting")):
        live = submit.live_jobs(plan, run)
        plan = plan.refreshed()  # A job may have finished some steps and left the queue.
        queued = {step.id for each in live for step in each.job.steps}
        fresh = [step for step in submit.outstanding_steps(plan) if step.id not in queued]
        jobs = submit.submit_chain(submit.jobs_for(fresh, plan, runtime, run), runtime, run, live, reset_work)
    if waiting := [step for step in steps if step.id in queued]:
        console.print(f"{len(waiting)} steps are already in Slurm's queue.")
    if old := submit.outdated_jobs(plan, runtime, run, live):
        kept = f"Jobs {', '.join(old)} keep the image and resources that they were submitted with"
        warn(f"{kept}. To change those, cancel the run and start it again.")
    for job in jobs:
        console.print(f"{job.name:<30} submitted as job {job.id} to {job.partition}")


def _preflight(steps: list[Step], runtime: Runtime, run: Run, sample: bool) -> None:
    """Have each image read the specs that it will get, and with `sample` also some of the data."""
    specs = [runtime.spec(step, run) for step in steps]
    for name in dict.fromkeys(spec.image_name for spec in specs):
        own = [spec for spec in specs if spec.image_name == name]
        if sample:
            console.print(f"Trying the settings and a sample of the data{f' in the {name} image' if name else ''}.")
        request = json.dumps({"specs": [spec.model_dump() for spec in own], "sample": sample})
        reads = [path for spec in own if not spec.step.fetches for path in spec.step.reads]
        for line in runtime.query(["check"], own[0].image, request, reads).splitlines():
            if line.startswith("Warning: "):  # A library may print too.
                console.print(line, style="yellow")


def _failed_gate(plan: Plan, run: Run, stage: str) -> Manifest:
    """Find the stage's failed gate. Only a verdict that the user can have seen may be overridden."""
    done = run.store.finished(plan.steps)
    kept = reusable_steps(plan, set(done))
    for step in plan.steps:
        if step.name == f"{stage}.gate" and step.id in kept and done[step.id].result["verdict"] == "fail":
            return done[step.id]
    raise InputError(f"--override {stage}: no gate of that stage has failed with these settings. Run without it first.")


def check_addresses() -> None:
    """Refuse an invalid proxy or endpoint in the environment. A library's own error would quote the password."""
    for name, address in os.environ.items():
        if not ADDRESS_NAME.fullmatch(name) or WITHOUT_LOGIN.fullmatch(address):
            continue
        if problem := _address_problem(address, name.upper().endswith("_PROXY")):
            raise InputError(f"The variable {name} holds no valid address. {problem}")


def _address_problem(address: str, proxy: bool) -> str | None:
    import httpx

    # Clients take a proxy without a scheme for one that speaks HTTP.
    scheme, _, rest = (address if "://" in address or not proxy else f"http://{address}").partition("://")
    if scheme.lower() not in (schemes := PROXIES if proxy else WEB):
        return f"It must begin with {' or '.join(f'{each}://' for each in schemes)}."
    if re.search(r"[/?#].*@", rest, re.DOTALL):
        return "In a user's name or a password, write / as %2F, ? as %3F, # as %23 and @ as %40."
    try:
        url = httpx.URL(f"{scheme}://{rest}")
        usable = re.fullmatch(r"[\w.:-]+", url.host) and (url.port or 0) in range(2**16)
    except (httpx.InvalidURL, ValueError):
        usable = False
    return None if usable else "It needs a host, no spaces, and a number as its port if it has one."
