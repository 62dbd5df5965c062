"""This module fills the templates and writes the report, on request and whenever a run or one of its jobs ends."""

import base64
import hashlib
import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from posttrain import __version__
from posttrain.report.page import curves, episodes, pipeline, scores, snapshot
from posttrain.report.page.snapshot import Snapshot
from posttrain.report.status import run_status
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError
from posttrain.utils.files import write_text
from posttrain.utils.processes import call_within

REPORT = "report.html"
TEMPLATES = Path(__file__).parent / "templates"
_MARK = b'<meta name="generator" content="posttrain'
# These are controls, halves of surrogate pairs, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
REPORT_TIMEOUT_SECONDS = 120


def write_report(run: Run, status: dict[str, Any] | None = None, out: Path | None = None) -> Path:
    """Write the report. Without a `status`, Slurm is not asked, so a queued step shows as not started."""
    if out:
        _refuse_to_replace(out)
    path = out or run.folder / REPORT
    write_text(path.resolve(), _render(_sections(Snapshot(run, status or run_status(run)))))
    return path


def _refuse_to_replace(out: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file, such as {out / REPORT}.")
    if out.is_file():
        with out.open("rb") as file:
            start = file.read(1000)
        if not start or _MARK in start:
            return
    if out.exists():
        raise InputError(f"{out} exists and is no report, so it is left as it is. Name another file.")


def _sections(seen: Snapshot) -> dict[str, Any]:
    groups = scores.evaluation_groups(seen)
    return {
        "status": seen.status,
        "lock": seen.lock,
        "base": pipeline.base_name(seen),
        "stages": pipeline.stages(seen),
        "failures": [step for step in seen.status["steps"] if step["state"] == "failed"],
        "warnings": pipeline.warnings(seen),
        "tables": [scores.score_table(seen, group) for group in groups],
        "comparison": scores.recipe_comparison(seen),
        "curves": curves.stage_curves(seen),
        "episodes": episodes.stage_episodes(seen),
        "heat": [found for group in groups for found in scores.heat_maps(group)],
        "data": pipeline.stage_data(seen),
        "replies": scores.sample_replies(seen, groups[0]) if groups else None,
        "cost": pipeline.cost(seen),
        "origin": pipeline.provenance(seen),
        "unread": list(dict.fromkeys(seen.unread)),
    }


def _render(sections: dict[str, Any]) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    templates = Environment(loader=FileSystemLoader(TEMPLATES), autoescape=True, **options)
    templates.filters |= snapshot.FILTERS
    style = (TEMPLATES / "style.css").read_text(encoding="utf-8")
    page = templates.get_template("page.html").render(
        **sections,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=__version__,
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], page) + "\n"


def refresh_report(run: Run, seconds: float = REPORT_TIMEOUT_SECONDS) -> Path | None:
    """Try to write the report. This must never fail a job, hide its error, or hold its GPUs on a hung file system."""
    try:
        return call_within(seconds, lambda: write_report(run) if (run.folder / "run.lock").exists() else None)
    except Exception as error:
        reason = error if isinstance(error, TimeoutError) else repr(error)
        print(f"Warning: the report could not be written: {reason}", file=sys.stderr, flush=True)
        return None
