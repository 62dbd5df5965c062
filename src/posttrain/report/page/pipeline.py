"""These functions gather the report's sections on the stages: their gates, data, warnings, cost and provenance."""

import io
import re
import shlex
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from posttrain.recipe.generate import GENERATE
from posttrain.recipe.schema import BASE
from posttrain.report.card_data import by_environment
from posttrain.report.evaluations import EXPORT
from posttrain.report.page.snapshot import Snapshot, counted, duration
from posttrain.report.status import generated_line
from posttrain.store.jobs import job_folders
from posttrain.store.kinds import kind_of
from posttrain.store.spec import Step
from posttrain.store.verdicts import NOT_GATED, ungated_scores
from posttrain.utils import shipped
from posttrain.utils.errors import InputError

MAX_SOURCES, MAX_WARNINGS = 40, 100
_ORDER = ("fail", "inconclusive", NOT_GATED, "pass")
_DROPPED = re.compile(r"\d+ (of \d+ rows|more rows of .*) dropped")
MAX_SOURCE_ROWS, MAX_REASONS, MAX_LANGUAGES = 60, 6, 12
FRESH_WORKDIR = "reproduction"


def base_name(seen: Snapshot) -> str:
    model = seen.lock.recipe.get("model", "")
    if isinstance(model, dict):
        return "generated"
    return Path(model).name if model.startswith("/") else str(model)


def stages(seen: Snapshot) -> list[dict[str, Any]]:
    names = list(filter(seen.steps_of, [BASE, *seen.stages, EXPORT]))
    return [_stage(seen, name, before) for before, name in zip([None, *names], names, strict=False)]


def _stage(seen: Snapshot, name: str, before: str | None) -> dict[str, Any]:
    steps, written = seen.steps_of(name), seen.stages.get(name, {})
    gates, kind = seen.steps_of(name, "gate"), written.get("kind", "")
    parent = seen.exported if name == EXPORT else gates[0].settings["parent"] if gates else None
    generated = seen.result(name, GENERATE)
    start = written.get("from") or parent
    gate, merge, trials = _gate(seen, gates), _merge(seen, name), seen.trials(name)
    taken = seen.result(name, kind).get("steps") if kind != "merge" else None
    seconds = sum(manifest.environment["seconds"] for manifest in seen.manifests(steps))
    label = kind.upper() if kind != "merge" else f"merge of {merge['count']}" if merge else kind
    facts = [label, taken and counted(taken, "update"), trials and counted(len(trials), "trial")]
    facts += [generated and counted(generated["rows"], "row")]
    state = _state(seen, steps)
    return {
        "name": name,
        "follows": before is not None and start == before,
        "start": start,
        "facts": [*filter(None, facts)],
        "time": duration(seconds) if seconds and state != "not started" else "",
        "state": gate["verdict"] if gate and state == "done" else state,
        "progress": next((seen.entry(step)["detail"] for step in steps if seen.entry(step)["state"] == "running"), ""),
        "gate": gate,
        "merge": merge,
        "generated": generated and generated_line(generated),
        "trials": trials,
        "kept": seen.kept_trial(name),
        "by": (seen.sweep(name) or {}).get("by"),
    }


def _state(seen: Snapshot, steps: list[Step]) -> str:
    states = {seen.entry(step)["state"] for step in steps}
    for state in ("failed", "running", "queued", "interrupted", "cancelled"):
        if state in states:
            return state
    if states == {"done"}:
        return "done"
    # All data is prepared before any stage trains.
    begun = any(step.id in seen.done for step in steps if not step.fetches and step.kind != "prepare")
    return "unfinished" if begun else "not started"


def _gate(seen: Snapshot, gates: list[Step]) -> dict[str, Any] | None:
    if not (found := seen.manifests(gates)):
        return None
    result = found[0].result
    override = seen.run.override_of(found[0]) if result["verdict"] == "fail" else None
    checks = sorted(result["checks"], key=lambda check: _ORDER.index(check["verdict"]))
    return {
        "verdict": "overridden" if override else result["verdict"],
        "override": override,
        "failures": result["failures"],
        "doubts": [check for check in checks if check["verdict"] != "pass"],
        "ungated": ungated_scores(checks),
        "passed": [check for check in checks if check["verdict"] == "pass"],
    }


def _merge(seen: Snapshot, name: str) -> dict[str, Any] | None:
    if not (result := seen.result(name, "merge")):
        return None
    parts = list(zip(result["sources"], result["factors"], strict=True))
    anchor = [(f"{result['anchor']} (anchor)", 1 - sum(result["factors"]))] if result.get("anchor") else []
    return {
        "count": len(parts) + len(anchor),
        "parts": parts[-MAX_SOURCES:] + anchor,
        "earlier": max(0, len(parts) - MAX_SOURCES),
        "adapter": result.get("adapter"),
        "settings": result.get("settings"),
        "anchor": result.get("anchor"),
        "sources": parts[-MAX_SOURCES:],
    }


def warnings(seen: Snapshot) -> list[tuple[str, str]]:
    """Return the model card's warnings and then the steps'. Dropped rows are shown with the data instead."""
    found = [("model card", line) for line in seen.result(EXPORT, "card").get("disclosed", [])]
    found += [
        (step.name, warning)
        for step in seen.lock.steps
        if step.id in seen.done and kind_of(step.kind).reports_warnings and not step.branch
        for warning in seen.done[step.id].warnings
        if not (step.kind == "prepare" and _DROPPED.match(warning))
    ]
    more = [("", f"And {len(found) - MAX_WARNINGS:,} more, in the steps' manifests.")] * (len(found) > MAX_WARNINGS)
    return found[:MAX_WARNINGS] + more


def stage_data(seen: Snapshot) -> list[dict[str, Any]]:
    prepared = {name: seen.result(name, "prepare") for name in seen.stages}
    return [_stage_data(name, result) for name, result in prepared.items() if result]


def _stage_data(name: str, result: dict[str, Any]) -> dict[str, Any]:
    sources = sorted(result["sources"], key=lambda source: -source["token_share"])
    languages = result.get("languages", {})
    mixed = len(languages.keys() - {"unknown"}) > 1
    return {
        "name": name,
        "sources": [_source(source) for source in sources[:MAX_SOURCE_ROWS]],
        "more": max(0, len(sources) - MAX_SOURCE_ROWS),
        "languages": [(code, each["token_share"]) for code, each in languages.items() if mixed][:MAX_LANGUAGES],
    }


def _source(source: dict[str, Any]) -> dict[str, Any]:
    label = source["source"]
    folder = f"{Path(label).parent.parent}/" if label.startswith("/") and len(Path(label).parts) > 3 else ""
    # Rows that `where` or `held_out` left out were not asked for, and do not count as read.
    lost = [
        (reason, entry, key == "dropped") for key in ("dropped", "left_out") for reason, entry in source[key].items()
    ]
    lost.sort(key=lambda each: -each[1]["count"])
    return source | {
        "name": label.removeprefix(folder),
        "reasons": [
            {"reason": reason, "count": entry["count"], "first": entry["first"].removeprefix(folder), "lost": dropped}
            for reason, entry, dropped in lost[:MAX_REASONS]
        ],
        "other": sum(entry["count"] for _, entry, _ in lost[MAX_REASONS:]),
    }


def cost(seen: Snapshot) -> dict[str, Any]:
    """Sum the cost from the jobs' own clocks, so that it needs no answer from Slurm."""
    states, jobs = {job["id"]: job["state"] for job in seen.status["jobs"]}, []
    for folder in job_folders(seen.run):
        try:
            job, attempts, hours = folder.read(), folder.attempts(), folder.gpu_hours()
        except (InputError, ValueError):
            seen.unread.append(f"The records in {folder.folder} are damaged, so that job's hours are not counted.")
            continue
        facts = job.model_dump(include={"id", "name", "partition", "nodes"})
        jobs.append(facts | {"state": states.get(job.id, ""), "attempts": attempts, "gpu_hours": hours})
    return {
        "jobs": jobs,
        "gpu_hours": sum(job["gpu_hours"] for job in jobs),
        "seconds": sum(manifest.environment["seconds"] for manifest in seen.done.values()),
    }


def provenance(seen: Snapshot) -> dict[str, Any]:
    done = {step.name: seen.done[step.id].environment for step in seen.lock.steps if step.id in seen.done}
    in_images = "train" in seen.lock.images
    return {
        "environments": [(image, versions, len(steps)) for (image, versions), steps in by_environment(done).items()],
        "in_images": in_images,
        "commands": [] if seen.lock.smoke or not seen.lock.recipe else _commands(seen, in_images),
        "recipe": _as_yaml(seen.lock.recipe),
    }


def _commands(seen: Snapshot, in_images: bool) -> list[str]:
    run, before, reason = seen.run, [], []
    if in_images:
        site = ["--site", seen.lock.site] if (shipped.SITES / f"{seen.lock.site}.yaml").is_file() else []
        command = ["posttrain", "reproduce", str(run.folder.absolute() / "run.lock"), *site]
    else:
        # `reproduce` needs images. In an empty work folder, `run` computes everything too.
        command, reason = (
            ["posttrain", "run", f"{run.name}.yaml", "--workdir", FRESH_WORKDIR],
            ["--reason", "As before."],
        )
        if seen.lock.pins:
            before = [
                ["mkdir", "-p", FRESH_WORKDIR],
                ["cp", str(run.store.workdir.absolute() / "pins.json"), FRESH_WORKDIR],
            ]
    # A gate can be overridden only once it has failed.
    overridden = [stage for stage, gate in seen.status["gates"].items() if gate["verdict"] == "overridden"]
    after = [[*command, "--override", stage, *reason] for stage in overridden]
    return [shlex.join(words) for words in [*before, command, *after]]


def _as_yaml(recipe: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = 110
    yaml.representer.sort_base_mapping_type_on_output = False  # The order of stages counts.
    yaml.dump(recipe, text)
    return text.getvalue()
