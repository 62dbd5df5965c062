"""These functions make the tables that the commands print."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from posttrain.store.jobs import Job
from posttrain.store.verdicts import ungated_scores


def table(headers: list[str], rows: list[list[str]], caption: str | None = None, numbers: bool = False) -> Table:
    made = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", min_width=len(caption or ""))
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if numbers and index else "left", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def as_text(*tables: Table, width: int = 160) -> str:
    console = Console(width=width, markup=False, highlight=False, emoji=False, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(*tables)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _cell(score: dict[str, Any] | None, ungated: bool) -> str:
    if score is None:
        return ""
    if score["mean"] is None:
        return "missing"
    cut = f"({score['truncated']:.0%} cut) " if score.get("truncated") else ""
    marks = "*" * (score["prompt"] == "plain") + "^" * ungated
    return f"{cut}{100 * score['mean']:.1f}{marks or ' '}"


def scores_table(status: dict[str, Any]) -> Table:
    return table(*score_rows(status), numbers=True)


def score_rows(status: dict[str, Any]) -> tuple[list[str], list[list[str]], str]:
    """Return a header for each stage, a row for each score with the gates' verdicts last, and a caption."""
    stages = status["scores"]
    counts = {name: score["items"] for scores in stages.values() for name, score in scores.items()}
    ungated = {(stage, name) for stage, gate in status["gates"].items() for name in ungated_scores(gate["checks"])}
    rows = [
        [name, str(count), *(_cell(scores.get(name), (stage, name) in ungated) for stage, scores in stages.items())]
        for name, count in counts.items()
    ]
    if status["gates"]:
        rows.append(["gate", "", *(status["gates"].get(stage, {}).get("verdict", "") for stage in stages)])
    caption = f"* prompted as plain text; {'^ not gated; ' * bool(ungated)}cut: replies that reached their limit"
    return ["score (%)", "items", *stages], rows, caption


def retrieval_table(status: dict[str, Any]) -> Table | None:
    """Return the latest model's long-context scores, by test and by depth."""
    for stage, scores in reversed(status["scores"].items()):
        if parts := {name: score["parts"] for name, score in scores.items() if "parts" in score}:
            columns = list(dict.fromkeys(key for own in parts.values() for key in own))
            rows = [
                [name, *(f"{100 * own[key]:.0f}" if key in own else "" for key in columns)]
                for name, own in parts.items()
            ]
            return table([stage, *columns], rows, "Depths are of the single and multikey tests", numbers=True)
    return None


def checks_table(status: dict[str, Any]) -> Table:
    rows = [[stage, c["verdict"], c["summary"]] for stage, gate in status["gates"].items() for c in gate["checks"]]
    return table(["gate", "verdict", "comparison"], rows)


def steps_table(status: dict[str, Any]) -> Table:
    rows = [
        [step["name"], step["state"], f"{step['seconds']:.0f} s" if "seconds" in step else "", step["detail"]]
        for step in status["steps"]
    ]
    return table(["step", "state", "time", ""], rows)


def jobs_table(status: dict[str, Any]) -> Table:
    keys = ("id", "name", "partition", "state", "reason", "time_left", "attempts")
    rows = [[*(str(job[key] or "") for key in keys), f"{job['gpu_hours']:.2f}"] for job in status["jobs"]]
    headers = ["job", "steps", "partition", "state", "reason", "time left", "attempts", "GPU-hours"]
    return table(headers, rows, f"{status['gpu_hours']:.2f} GPU-hours billed so far, by the jobs' own clocks")


def planned_jobs_table(jobs: list[Job]) -> Table:
    rows = []
    for job in jobs:
        limit = f"{job.minutes // 60}:{job.minutes % 60:02}"
        rows.append([job.name, job.partition, str(job.nodes), str(job.gpus or ""), limit, f"{job.billing:g}"])
    return table(["job", "partition", "nodes", "GPUs a node", "time limit", "GPU-hours an hour"], rows)


def figure(value: float | None) -> str:
    return "?" if value is None else f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def evaluation_table(estimates: list[dict[str, Any]]) -> Table:
    headings = {"models": "models", "prompt_tokens": "prompt tokens", "reply_tokens": "reply tokens", "hours": "hours"}
    headings |= {"gpu_hours": "GPU-hours"} if any(each["gpu_hours"] for each in estimates) else {}
    rows = [[each["name"], *(figure(each[key]) for key in headings)] for each in estimates]
    return table(["evaluation", *headings.values()], rows, "From assumed speeds and lengths", numbers=True)


def estimates_table(estimates: list[dict[str, Any]]) -> Table:
    headings = {
        "devices": "devices",
        "micro_batch_tokens": "token budget",
        "peak_memory_gib": "GiB on each",
        "steps": "updates",
        "seconds_per_step": "s an update",
        "hours": "hours",
    } | ({"gpu_hours": "GPU-hours"} if any(each["gpu_hours"] for each in estimates) else {})
    rows = [[each["stage"], *(figure(each[key]) for key in headings), each["basis"]] for each in estimates]
    return table(["estimate", *headings.values(), "time from"], rows)
