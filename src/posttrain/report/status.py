"""This module reads a run's state from the store and from Slurm, and explains why a job waits or has failed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.recipe.branching import DIVERGED
from posttrain.recipe.generate import GENERATE
from posttrain.redaction.secrets import redact
from posttrain.store import coordination
from posttrain.store.jobs import JobState
from posttrain.store.results import LOG
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.errors import GateError

FAILURE_CAUSES = {
    r"(HIP|CUDA) out of memory|OutOfMemoryError": (
        "out of GPU memory. Lower micro_batch_tokens, eval.batch_tokens or max_length, set offload_activations, "
        "or raise resources.nodes"
    ),
    r"OUT_OF_MEMORY|oom[-_]kill|MemoryError|Cannot allocate memory": (
        "out of memory on the node. Ask for more memory or more devices; files in /tmp count too"
    ),
    r"Disk quota exceeded|No space left on device": "a storage quota or a full disk. Free some space or files",
    r"TIMEOUT|DUE TO TIME LIMIT": "a time-out. Raise resources.time, or the site's time or save_before",
    r"NODE_FAIL|BOOT_FAIL|DUE TO NODE FAILURE": "a node failed",
    r"PREEMPTED": "the job was preempted",
    r"(NCCL|RCCL) (error|WARN)|DistBackendError|DistNetworkError": "the ranks lost each other. Try `make doctor`",
}
PENDING_REASONS = {
    r"Dependency$": "waits for the job before it",
    r"DependencyNever": "the job before it failed",
    r"Priority|Resources|None": "waits for free nodes",
    r"BeginTime": "was requeued, and starts again shortly",
    r"Grp.*(Minutes|Mins|Wall)": "the account's allocation is used up",
    r"Max.*Job|JobLimit": "waits for another of your jobs, as only so many may run",
    r"ReqNodeNotAvail|Reserv": "waits for nodes that are down or reserved. Before maintenance, a shorter time may fit",
    r"[hH]eld": "is held. `scontrol release` lets it go",
}


def _match(table: dict[str, str], text: str) -> str | None:
    return next((words for pattern, words in table.items() if re.search(pattern, text)), None)


def explain_failure(message: str) -> str:
    cause, message = _match(FAILURE_CAUSES, message), redact(message)
    return f"{message}\nLikely cause: {cause}." if cause else message


def pending_reason(job: JobState) -> str:
    if job.state != "PENDING":
        return f"in job {job.job.id}, which is {job.state.lower()}"
    return f"job {job.job.id} {_match(PENDING_REASONS, job.reason) or 'waits'} ({job.reason})"


def _last_attempt(job: JobState) -> str:
    if not job.folder.log.exists():
        return ""
    with job.folder.log.open("rb") as file:
        file.seek(max(0, job.folder.log.stat().st_size - 20_000))
        return re.split(r"Job \d+, attempt .*", file.read().decode(errors="replace"))[-1]


def failure_cause(job: JobState) -> str | None:
    """Say why a job failed. Return None if someone cancelled it or a gate ended it."""
    if failure := job.folder.read_note("failure"):
        return None if failure["status"] == GateError.status else explain_failure(failure["message"])
    log = _last_attempt(job)
    if cause := _match(FAILURE_CAUSES, f"{job.state}\n{log}"):
        return f"Likely cause: {cause}."
    if job.state in ("CANCELLED", "COMPLETED") or (job.state == "ENDED" and "CANCELLED AT" in log):
        return None
    if not job.folder.log.exists():
        return f"Job {job.job.id} could not start its log. Every node must be able to write in {job.folder.folder}."
    return " ".join([f"Job {job.job.id} ended as {job.state}.", *redact(log).strip().splitlines()[-3:]])


def _shares(entry: dict[str, Any]) -> str:
    return f"{entry['row_share']:.1%} of rows, {entry['token_share']:.1%} of tokens"


def mix_lines(prepared: dict[str, Any]) -> list[str]:
    """Describe a stage's prepared data. The share of a sole source, language or reward is left out."""
    sources, languages = prepared["sources"], prepared.get("languages", {})
    lines = [f"{source['source']}: {_shares(source)}" for source in sources if len(sources) > 1 and languages]
    if len(languages.keys() - {"unknown"}) > 1:
        lines.append("Languages: " + "; ".join(f"{code} {_shares(languages[code])}" for code in list(languages)[:5]))
    for what in ("reward", "teacher", "label"):
        if len(counts := prepared.get(f"{what}s", {})) > 1:
            lines.append(f"Rows for each {what}: " + ", ".join(f"{name} {count}" for name, count in counts.items()))
    for source in sources:
        for reason, entry in source.get("left_out", {}).items():
            lines.append(f"{entry['count']} rows {reason}. The first: {entry['first']}")
    return lines


def examples_line(rows: dict[str, int]) -> str:
    """Say how many of each task's rows are worked examples, or return an empty text."""
    counts = ", ".join(f"{count} of {task}" for task, count in rows.items())
    return counts and f"These last rows are held back as worked examples, and are not scored: {counts}."


def generated_line(result: dict[str, Any]) -> str:
    """Say what a generate stage kept, and why it left out the rest."""
    failed = "".join(f" {count:,} {why}." for why, count in result["failed"].items())
    kept = f"{result['rows']:,} rows from {result['kept_prompts']:,} of {result['prompts']:,} prompts"
    return f"{kept}. {result['passed']:,} of {result['replies']:,} replies passed.{failed}"


def sweep_line(sweep: dict[str, Any]) -> str:
    def shown(trial: dict[str, Any]) -> str:
        values = ", ".join(f"{key}={value}" for key, value in trial["values"].items())
        score = DIVERGED if DIVERGED in trial else f"{trial['score']:.4g}"
        return f"{values}: {score}{' (kept)' * (trial['name'] == sweep['best'])}"

    return f"By {sweep['by']}: {'; '.join(map(shown, sweep['trials']))}"


def _unfinished(run: Run, step: Step, job: JobState | None) -> dict[str, Any]:
    work = run.store.work(step.id)
    facts = {"log": str(work.log) if work.log.exists() else None} | ({"job": job.job.id} if job else {})
    if coordination.is_held(run.store.lock(step.id)):
        left = f", {job.time_left} left in job {job.job.id}" if job and job.active else ""
        return facts | {"state": "running", "detail": f"{work.progress_text()}{left}".lstrip(", ")}
    if job and job.active:
        return facts | {"state": "queued", "detail": f"{pending_reason(job)} {work.progress_text()}".strip()}
    if failure := work.read_note("error"):
        return facts | {"state": "failed", "detail": explain_failure(failure["message"]), "status": failure["status"]}
    if job:
        return facts | _ended(run, step, job)
    return facts | {"state": "interrupted" if work.log.exists() else "pending", "detail": work.progress_text()}


def _ended(run: Run, step: Step, job: JobState) -> dict[str, Any]:
    """Return the state of a step whose job has ended. The failure is blamed on the job's first unfinished step."""
    first = next((each for each in job.job.steps if not run.store.is_current(each)), step)
    started = bool(job.folder.attempts()) or job.folder.log.exists() or job.state == "FAILED"
    cause = failure_cause(job) if started and (first.id == step.id or job.job.keep_going) else None
    if cause is None:
        return {"state": "cancelled", "detail": run.store.work(step.id).progress_text()}
    return {"state": "failed", "detail": cause, "status": (job.folder.read_note("failure") or {}).get("status", 1)}


def _job_entry(each: JobState) -> dict[str, Any]:
    facts = each.job.model_dump(include={"id", "name", "partition", "nodes"})
    return facts | {
        "state": each.state,
        "reason": each.reason if each.state == "PENDING" else None,
        "time_left": each.time_left if each.active else None,
        "attempts": len(each.folder.attempts()),
        "gpu_hours": each.folder.gpu_hours(),
        "log": str(each.folder.log) if each.folder.log.exists() else None,
    }


def run_status(run: Run, jobs: Sequence[JobState] = ()) -> dict[str, Any]:
    lock = run.read_lock()
    latest = {step.id: each for each in jobs for step in each.job.steps}
    own = [_job_entry(each) for each in jobs if each.job.run == run.name]
    done = run.store.finished(step for step in lock.steps if not coordination.is_held(run.store.lock(step.id)))
    steps, scores, gates, model = [], {}, {}, None
    for step in lock.steps:
        entry = {"name": step.name, "stage": step.stage, "kind": step.kind, "key": step.key}
        if (manifest := done.get(step.id)) is None:
            steps.append(entry | _unfinished(run, step, latest.get(step.id)))
            continue
        detail = f"Diverged. {manifest.result[DIVERGED]}." if DIVERGED in manifest.result else ""
        if step.kind == "choose":
            detail = sweep_line(manifest.result["sweep"])
        if step.kind == GENERATE:
            detail = generated_line(manifest.result)
        if step.kind == "prepare_eval":
            detail = examples_line(manifest.result.get("worked_examples", {}))
        if step.branch:
            pass  # A trial's model and validation scores are no results of the run.
        elif step.kind == "eval":
            scores[step.stage] = manifest.result["scores"]
        elif step.kind == "gate":
            verdict = manifest.result["verdict"]
            detail = "overridden" if verdict == "fail" and run.override_of(manifest) else verdict
            gates[step.stage] = {"verdict": detail, "checks": manifest.result["checks"]}
        elif "model/config.json" in manifest.files and step.linked:
            model = str(run.folder / step.stage / "model")
        log, seconds = str(run.store.folder(step.id) / LOG), manifest.environment["seconds"]
        steps.append(entry | {"state": "done", "detail": detail, "log": log, "seconds": seconds})
    return {
        "name": run.name,
        "state": _state(run, {step["state"] for step in steps}, gates),
        "folder": str(run.folder),
        "model": model,
        "steps": steps,
        "scores": scores,
        "gates": gates,
        "overrides": run.overrides(),
        "smoke": lock.smoke,
        "dev": lock.dev,
        "jobs": own,
        "gpu_hours": sum(job["gpu_hours"] for job in own),
    }


def _state(run: Run, states: set[str], gates: dict[str, Any]) -> str:
    if "running" in states or coordination.is_held(run.lock_file):
        return "running"
    if any(gate["verdict"] == "fail" for gate in gates.values()):
        return "stopped by a gate"
    stopped = next((state for state in ("failed", "queued", "cancelled") if state in states), "unfinished")
    return "done" if states == {"done"} else stopped


def outcome_lines(status: dict[str, Any], compared: bool) -> list[str]:
    """Say where the model is. Of several that are compared, the last one made is no choice."""
    if status["smoke"]:
        return [f"The smoke run is {status['state']}. Its scores and models mean nothing."]
    lines = ["Made in dev mode, so no image holds its code."] if status["dev"] else []
    if status["model"] and (not compared or Path(status["model"]).parent.name == "export"):
        rejected = any(gate["verdict"] == "fail" for gate in status["gates"].values())
        lines.append(f"Model{', which failed its gate' if rejected else ''}: {status['model']}")
    return lines


def override_lines(status: dict[str, Any]) -> list[str]:
    return [
        f"{entry['user']} overrode a gate after {entry['stage']} at {entry['time']}: {entry['reason']}"
        for entry in status["overrides"]
    ]
