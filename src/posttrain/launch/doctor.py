"""These functions check a site: first from this machine, then in each image where the steps would run."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from posttrain.images.apptainer import ContainerCli, current_path
from posttrain.launch import slurm, submit
from posttrain.launch.local import LocalExecutor
from posttrain.launch.progress import console
from posttrain.launch.runtime import Runtime, expected_runtime, open_runtime
from posttrain.launch.start import stale_image_warnings
from posttrain.plan.jobs import single_job
from posttrain.plan.resources import dims_of
from posttrain.recipe.schema import Recipe, TinyBase
from posttrain.recipe.site import Site
from posttrain.report.status import run_status
from posttrain.sizing.degrees import model_fault
from posttrain.store import coordination
from posttrain.store.jobs import Job, JobFolder
from posttrain.store.kinds import STEP_KINDS
from posttrain.store.results import Store
from posttrain.store.runs import Run, RunLock
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError, PosttrainError
from posttrain.utils.files import hash_json, write_text

OK, WARNING, PROBLEM = "ok", "warning", "problem"
# A 2B run keeps two checkpoints of 23 GB, a model for each stage, and the data.
ENOUGH_GB, LEAST_GB = 200, 2
ADVICE = {
    "devices": "Check the site's pass_env and exec_options, and that the driver supports this flavour.",
    "all-reduce": "Check the site's env (NCCL_SOCKET_IFNAME), and run again with --nodes 1 to rule out the network.",
    "kernels": "Its log has the traceback. Try the other flavour.",
    "training": "Its log has the traceback.",
    "context parallelism": "Until it is fixed, set `resources.context_parallel: 1`, which limits max_length.",
    "expert parallelism": "Until it is fixed, set `resources.expert_parallel: 1`. Dense models do not need it.",
    "speed": "Its log has the traceback. If memory ran out, the recipe's own job may too, so try a smoke run.",
    "gradients": "Training may learn the wrong thing on this device. Try the other flavour.",
    "vllm": "Its log has vLLM's own messages. Until it is fixed, GRPO can sample with `engine: transformers`.",
}
# These keys of a stage decide how fast its rows are trained on.
SPEED_KEYS = {"max_length", "batch_size", "micro_batch_tokens", "pack", "gradient_checkpointing", "offload_activations"}
SPEED_KEYS |= {"lora", "router"}
VERL_ADVICE = {"weight sync": "Until it is fixed, try `engine: transformers`, or `backend: trl`."}
MEGATRON_ADVICE = {"megatron": "Until it is fixed, leave `verl.megatron` out: the stage is then sharded with FSDP2."}


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: str
    detail: str


def _run_check(check: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(check, OK, attempt())
    except (PosttrainError, OSError) as error:
        return Finding(check, PROBLEM, str(error))


def check_host(site: Site, nodes: int) -> Iterator[Finding]:
    if expected_runtime(site).images:
        yield _run_check("runtime", lambda: ContainerCli.of(site).version())
        for path in site.binds:
            missing = "It does not exist. Create it, or take it out of the site's binds."
            yield Finding(f"bind {path}", *((OK, "") if Path(path).exists() else (PROBLEM, missing)))
    yield from _image_findings(site)
    yield (folder := _run_check("work folder", lambda: _check_workdir(Path(site.workdir))))
    if folder.verdict == OK:
        yield _free_space(Path(site.workdir))
        if site.cluster:
            yield _run_check("account", lambda: _check_account(site, nodes))


def _image_findings(site: Site) -> Iterator[Finding]:
    try:
        runtime = open_runtime(site, names=site.images)
    except InputError as error:
        yield Finding("images", PROBLEM, str(error))
        return
    if not runtime.images:
        yield Finding("images", OK, "None are needed: steps use the local install.")
        return
    for name, flavor in site.images.items():
        if image := runtime.images.get(name):
            stale = stale_image_warnings(Runtime(site, {name: image}))
            about = f"{flavor}, {image.labels.get('posttrain.versions')}"
            yield Finding(f"image {name}", *((WARNING, stale[0]) if stale else (OK, about)))
        else:
            fix = f"{current_path(site, name, flavor)} is absent. `make image-{name}` builds it."
            yield Finding(f"image {name}", WARNING, fix)


def _check_workdir(workdir: Path) -> str:
    try:
        with coordination.hold(Store(workdir).lock("doctor")):
            return str(workdir)
    except OSError as error:
        raise InputError(f"{workdir} cannot be written or locked: {error}. Check the account or --workdir.") from None


def _free_space(workdir: Path) -> Finding:
    free = shutil.disk_usage(workdir).free / 1e9
    verdict = PROBLEM if free < LEAST_GB else WARNING if free < ENOUGH_GB else OK
    advice = "" if verdict == OK else f" Allow {ENOUGH_GB} GB for a 2B run: free some, or use another --workdir."
    return Finding("free space", verdict, f"{free:.0f} GB.{advice}")


def _check_account(site: Site, nodes: int) -> str:
    runtime = expected_runtime(site)
    job = _job(_steps(runtime, nodes), runtime, Run(Store(Path(site.workdir)), "doctor"))
    with tempfile.TemporaryDirectory(dir=site.workdir) as temporary:
        folder = JobFolder(Path(temporary))
        write_text(folder.script, submit.job_script(job, folder, runtime))
        slurm.check_script(folder.script, f"a job of the account {site.account}")
    return f"Slurm accepts a job on {job.partition}{f' for {site.account}' if site.account else ''}."


def speed_settings(recipe: Recipe) -> dict[str, object]:
    """Describe a recipe's model and its stage with the longest rows to the job, which has none of their files."""
    if not recipe.trained:
        raise InputError(f"The recipe {recipe.name} has no stage that trains, so there is nothing to time.")
    dims = dims_of(recipe.model)
    stage = max(recipe.trained.values(), key=lambda each: each.length_limit(dims.context if dims else None))
    if fault := dims and (stage.length_error(dims.context) or model_fault(dims, stage)):
        raise InputError(fault)
    resources = stage.resources.dump(include={"nodes", "context_parallel", "expert_parallel"}, exclude_none=True)
    return {
        "model": "the tiny base" if isinstance(recipe.model, TinyBase) else recipe.model,
        "dims": dims and asdict(dims),
        "stage": stage.dump(include=SPEED_KEYS, exclude_none=True) | {"resources": resources},
    }


def _steps(runtime: Runtime, nodes: int, recipe: Recipe | None = None) -> list[Step]:
    wanted: dict[str, dict[str, object]] = {name: {"image": name} for name in runtime.images or ["local"]}
    if recipe:  # All images train with the same libraries, so one is timed.
        wanted.get("train", next(iter(wanted.values())))["speed"] = speed_settings(recipe)
    if "vllm" in runtime.images or (not runtime.images and find_spec("verl")):
        # Weights reach a sampler in one way on a shared device, and in another on its own.
        wanted |= {name: {"image": "vllm", "asynchronous": "split" in name} for name in ("verl", "verl-split")}
        if recipe and any(stage.megatron for stage in recipe.trained.values()):
            wanted["megatron"] = {"image": "vllm", "megatron": True}
    steps = []
    for name, own in wanted.items():
        settings = own | {"stage": {"resources": {"nodes": nodes}}}
        facts = {"kind": "doctor", "revision": STEP_KINDS["doctor"].revision, "key": hash_json(settings)}
        steps.append(Step.model_validate(facts | {"name": f"{name}.doctor", "stage": name, "settings": settings}))
    return steps


def _job(steps: list[Step], runtime: Runtime, run: Run) -> Job:
    job = single_job("checks", [runtime.spec(step, run) for step in steps], runtime.site, "1h")
    return job.model_copy(update={"keep_going": True, "hang_after": min(job.hang_after, 900)})


def check_images(site: Site, nodes: int, dev: bool, recipe: Recipe) -> Iterator[Finding]:
    runtime, top = open_runtime(site, dev, names=site.images), Path(site.workdir) / "doctor"
    run = Run(Store(top / datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")), "doctor")
    steps = _steps(runtime, nodes, recipe)
    run.write_lock(RunLock(recipe={}, site=site.name, steps=steps, images=runtime.images))
    if site.cluster:
        (job,) = submit.submit_chain([_job(steps, runtime, run)], runtime, run, [])
        console.print(f"Waiting for job {job.id} on {job.partition}.")
        try:
            slurm.wait(run)
        except KeyboardInterrupt:
            slurm.cancel_run(run)
            raise
    else:
        for step in steps:
            with suppress(PosttrainError):
                LocalExecutor([step], runtime, run).execute()
    for step, state in zip(steps, run_status(run, slurm.job_states(run, history=True))["steps"], strict=True):
        yield from _findings(step, run, runtime, state["detail"] or state["state"], state["log"])


def _findings(step: Step, run: Run, runtime: Runtime, failure: str, log: str | None) -> Iterator[Finding]:
    manifest = run.store.manifest(step.id)
    passed = manifest.result if manifest else run.store.work(step.id).read_note("checks") or {}
    checks = (
        MEGATRON_ADVICE if "megatron" in step.settings else VERL_ADVICE if "asynchronous" in step.settings else ADVICE
    )
    for check, advice in checks.items():
        if check not in passed and (manifest or (check == "speed" and check not in step.settings)):
            continue  # The image is older than this check, or another one is timed.
        if check not in passed:
            flavor = image.flavor if (image := runtime.image_for(step)) else None
            other = {"rocm6": "rocm7", "rocm7": "rocm6"}.get(flavor or "")
            change = f" If it persists, try `make image-{step.settings['image']} FLAVOR={other}`." if other else ""
            yield Finding(f"{step.stage}: {check}", PROBLEM, f"{failure}\n{advice}{change}\nSee {log or run.folder}.")
            return
        yield Finding(f"{step.stage}: {check}", OK, passed[check])
    for warning in manifest.warnings if manifest else []:
        yield Finding(f"{step.stage}: kernels", WARNING, warning)
