"""These functions write job scripts from the templates in `slurm/` and submit them.

The steps that are neither finished nor queued become a chain of jobs, which branches at a sweep. Images are built in a
CPU job, since a login node has too little memory.
"""

import math
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from posttrain.images.apptainer import ContainerCli
from posttrain.images.build import BUILD_VARIABLES
from posttrain.launch import slurm
from posttrain.launch.progress import console
from posttrain.launch.runtime import Runtime
from posttrain.plan.checkpoint_retention import kept_by
from posttrain.plan.fit import check_fit
from posttrain.plan.jobs import chain_jobs, single_job
from posttrain.plan.plan import Plan
from posttrain.plan.resources import Placement, check_limits
from posttrain.plan.reuse import Reuse
from posttrain.recipe.common import seconds
from posttrain.recipe.site import Site
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.redaction.secrets import secret_names
from posttrain.store.jobs import FINAL_STATES, Job, JobFolder, JobState
from posttrain.store.runs import Run
from posttrain.store.spec import Needs, Spec, Step
from posttrain.utils import shipped
from posttrain.utils.errors import InputError, PosttrainError, StepError
from posttrain.utils.files import hash_json, write_json, write_text

REGISTRY_PASSWORDS = ("APPTAINER_DOCKER_PASSWORD", "SINGULARITY_DOCKER_PASSWORD")


def render(template: str, folder: JobFolder, **values: Any) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    if odd := re.search(r'[%"\\\x00-\x1f]', str(folder.folder)):
        raise InputError(f"Slurm cannot take a folder with {odd[0]!r} in its name: {folder.folder}")
    options: dict[str, Any] = {"trim_blocks": True, "keep_trailing_newline": True, "undefined": StrictUndefined}
    templates = Environment(loader=FileSystemLoader(shipped.SLURM), **options)
    templates.filters |= {"quote": lambda value: shlex.quote(str(value)), "words": shlex.join}
    return templates.get_template(template).render(folder=folder, **values)


def job_script(job: Job, folder: JobFolder, runtime: Runtime) -> str:
    commands = []
    for index, segment in enumerate(job.segments):
        reads = [path for spec in segment.specs for path in spec.step.reads]
        server = runtime.sandbox_server(any(spec.step.needs.sandboxes for spec in segment.specs))
        commands.append(
            server + runtime.arguments(["job", str(folder.folder), str(index)], segment.specs[0].image, reads)
        )
    return render(
        "job.sbatch.j2",
        folder,
        **job.model_dump(include={"partition", "nodes", "cpus", "memory"}),
        name=job.slurm_name,
        minutes=job.minutes,
        job=job,
        site=runtime.site,
        commands=commands,
        prefix=runtime.prefix,
        variables=runtime.variables(),
    )


def new_folders(top: Path, jobs: list[Job]) -> list[JobFolder]:
    taken = max((int(number) for path in top.glob("*-*") if (number := path.name.split("-")[0]).isdecimal()), default=0)
    return [JobFolder(top / f"{taken + index:04}-{job.name}") for index, job in enumerate(jobs, 1)]


def outstanding_steps(plan: Plan) -> list[Step]:
    """List the steps left to compute. Identical stages share a step, which waits only for the first one's gates."""
    first: dict[str, Step] = {}
    for step in plan.pending:
        first.setdefault(step.id, step)
    return [step for step in first.values() if not step.fetches]


def _reads_a_stage(step: Step) -> bool:
    return any("stage" in source for source in step.settings["stage"]["data"])


def _adopting_first(steps: list[Step], reuse: Reuse) -> list[Step]:
    """Move steps that are reused unless their rows change to just after preparation, where they need no GPU."""
    without_gpus = {"adopt_only": True, "branch": None, "needs": Needs()}
    awaited = {name for names in reuse.unless_changed.values() for name in names}
    # These come after the GPU steps that make their rows, unless those are among the steps that are moved.
    late = {step.id for step in steps if step.kind == "prepare" and _reads_a_stage(step)}
    moved: list[Step] = []
    others: list[Step] = []
    for step in steps:
        if step.id in reuse.unless_changed:
            moved.append(step.model_copy(update=without_gpus))
        else:
            (moved if step.id in late and step.name in awaited else others).append(step)
    early = (place for place, step in enumerate(others, 1) if step.kind == "prepare" and step.id not in late)
    prepared = max(early, default=0)
    return [*others[:prepared], *moved, *others[prepared:]]


def jobs_for(steps: list[Step], plan: Plan, runtime: Runtime, run: Run) -> list[Job]:
    assert runtime.site.cluster is not None
    check_fit(steps, plan.dims, runtime.site)
    specs = [runtime.spec(step, run) for step in _adopting_first(steps, plan.reuse)]
    if specs and "smoke" in plan.mode:
        return [single_job("all", specs, runtime.site)]
    return chain_jobs(specs, plan, runtime.site)


def _settled_job_states(run: Run, ids: set[str]) -> list[JobState]:
    """Wait out jobs that are ending, since Slurm does not say whether they will be gone or requeued."""
    deadline = time.monotonic() + 120
    while True:
        states = slurm.job_states(run, shared=True)
        ours = [each for each in states if each.job.run == run.name or ids & each.job.step_ids]
        if not (ending := [each.job.id for each in ours if each.state == "COMPLETING"]):
            return states
        if time.monotonic() > deadline:
            raise InputError(f"Job {ending[0]} is still ending. Run again when `posttrain status` no longer says so.")
        time.sleep(2)


def live_jobs(plan: Plan, run: Run) -> list[JobState]:
    """Return the jobs in this work folder that can still run, and cancel this run's jobs that cannot."""
    states = _settled_job_states(run, {step.id for step in plan.steps})
    lost = {each.job.id for each in states if not each.active and each.state != "COMPLETED"}
    blocked: list[JobState] = []
    while more := [each for each in states if each.active and each not in blocked and lost & set(each.job.after)]:
        blocked += more
        lost |= {each.job.id for each in more}
    slurm.cancel([str(each.job.id) for each in blocked if each.job.run == run.name])
    return [each for each in states if each.active and each not in blocked]


def refuse_conflicts(plan: Plan, run: Run, live: list[JobState]) -> None:
    wanted = {step.id: step for step in plan.steps}
    redone = {step.id for step in outstanding_steps(plan)} if plan.rerun else set()
    for each in live:
        theirs = each.job.step_ids
        if (each.job.run == run.name and not theirs <= wanted.keys()) or theirs & redone:
            raise InputError(
                f"The run '{each.job.run}' still has job {each.job.id}, which this would upset. Wait for it, "
                f"stop it with `posttrain cancel {each.job.run}`, or give other settings a name: --set name=NEW."
            )
        for step in (step for step in each.job.steps if step.kind in STAGE_KINDS and step.id in wanted):
            if (queued := kept_by(step)).joined(kept_by(wanted[step.id])) != queued:
                raise InputError(
                    f"Job {each.job.id} trains {step.stage} without keeping a checkpoint that a later stage now names. "
                    f"Run `posttrain cancel {each.job.run}` and then this again: training goes on where it was."
                )


def outdated_jobs(plan: Plan, runtime: Runtime, run: Run, live: list[JobState]) -> list[str]:
    """Return the ids of the run's jobs whose resources, speed settings or image are no longer those asked for."""

    def setup(spec: Spec) -> object:
        return spec.step.settings, spec.image and spec.image.sha256

    asked = [setup(runtime.spec(step, run)) for step in plan.steps]
    own = [each.job for each in live if each.job.run == run.name]
    return [str(job.id) for job in own if any(setup(s) not in asked for part in job.segments for s in part.specs)]


def submit_chain(
    jobs: list[Job], runtime: Runtime, run: Run, live: list[JobState], accepted: Callable[[], None] = lambda: None
) -> list[Job]:
    """Have Slurm check every job, then call `accepted`, and only then submit them."""
    folders = new_folders(run.folder / "jobs", jobs)
    try:
        for job, folder in zip(jobs, folders, strict=True):
            write_text(folder.script, job_script(job, folder, runtime))
            slurm.check_script(folder.script, f"the job for {job.name}")
    except PosttrainError:
        for folder in folders:
            shutil.rmtree(folder.folder, ignore_errors=True)
        raise
    accepted()
    # A job may go on for days after a step that is needed here, so only unfinished steps are waited for.
    unfinished = ((step, each) for each in live for step in each.job.steps if not run.store.is_current(step))
    producers = {step.id: str(each.job.id) for step, each in unfinished}
    trunk = [str(each.job.id) for each in live if each.job.run == run.name and not each.job.steps[0].branch][-1:]
    ends: dict[str, list[str]] = {}
    submitted = []
    for job, folder in zip(jobs, folders, strict=True):
        branch = job.steps[0].branch
        previous = ends.get(branch, trunk) if branch else [id for end in ends.values() for id in end] or trunk
        needs = {need for step in job.steps for need in (*step.inputs.values(), *step.gates)}
        job = job.model_copy(update={"after": sorted({*previous, *(producers[id] for id in producers.keys() & needs)})})
        # The record is written before and after, so that a job is found again if this process ends in between.
        folder.write(job)
        job = job.model_copy(update={"id": slurm.submit(folder.script, job.after, runtime.withheld_variables())})
        folder.write(job)
        trunk, ends = (trunk, ends | {branch: [str(job.id)]}) if branch else ([str(job.id)], {})
        submitted.append(job)
    return submitted


def build_in_job(site: Site, arguments: list[str], pulls: bool) -> None:
    """Submit the build and follow its job. If the same build is already queued, this follows that job."""
    assert site.cluster is not None
    name = f"posttrain-build-{hash_json([site.image_dir, arguments])[:8]}"
    folder, wanted = JobFolder(Path(site.image_dir) / "cache" / name), site.cluster.build
    done = folder.folder / "done"
    if not _is_active(name):
        check_limits("The build", Placement(wanted, 1, 0, wanted.time), site.cluster)
        write_json(folder.folder / "site.json", site.dump(exclude_none=True))
        command = [sys.executable, "-P", "-m", "posttrain", "image", "build", *arguments]
        command += ["--here", "--site", str(folder.folder / "site.json")]
        tools = Path(ContainerCli.of(site).path).parent
        sizes = wanted.model_dump(exclude={"time"}) | {"nodes": 1, "minutes": math.ceil(seconds(wanted.time) / 60)}
        script = render(
            "build.sbatch.j2", folder, name=name, site=site, command=command, done=done, tools=tools, **sizes
        )
        write_text(folder.script, script)
        slurm.check_script(folder.script, "the build job")
        done.unlink(missing_ok=True)
        folder.log.write_text("")
        job = slurm.submit(folder.script, [], _withheld(pulls))
        console.print(f"Submitted the build as job {job}. Ctrl-C leaves it running.")
    follow(folder, name, sys.stderr)
    if not done.exists():
        raise StepError(f"The build job failed. Its log is {folder.log}.")


def follow(folder: JobFolder, name: str, output: TextIO) -> None:
    """Copy the log of the job of this name to `output`, until the job has ended."""
    with folder.log.open(errors="replace") as log:
        for _ in slurm.polls():
            with suppress(slurm.SlurmUnavailableError):
                over = not _is_active(name)
                print(log.read(), end="", file=output, flush=True)
                if over:
                    return


def _withheld(pulls: bool) -> list[str]:
    """List the secrets that a build does not need. It needs the registry's login only if it pulls a base."""
    needed = {*BUILD_VARIABLES, "PIP_FIND_LINKS", *(REGISTRY_PASSWORDS if pulls else ())}
    return [name for name in secret_names(os.environ) if name.upper() not in needed]


def _is_active(name: str) -> bool:
    return any(each.state not in FINAL_STATES for each in slurm.list_queue([name]))
