"""These functions write a plan and a status for one screen."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from posttrain.report.page.snapshot import counted, duration
from posttrain.report.stages import StageRow
from posttrain.report.tables import figure, score_rows

WIDTH, HEIGHT = 100, 24
MIN_DATA_WIDTH, MIN_SCORES = 12, 3


def wrapped(sentences: Iterable[str]) -> list[str]:
    lines = (line for text in sentences for line in text.splitlines())
    options: dict[str, Any] = {"subsequent_indent": "  ", "break_on_hyphens": False}
    return [part for line in lines for part in textwrap.wrap(line, WIDTH, **options)]


def shortened(text: str, width: int) -> str:
    """Cut out the middle, since names often differ only in their ends."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}…{text[len(text) - (width - 1) // 2 :]}"


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> list[str]:
    """Return a table's lines. The columns that are not in `left` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if place in left else str.rjust for place in range(len(widths))]
    cells = (zip(pads, row, widths, strict=True) for row in rows)
    return ["  ".join(pad(cell, width) for pad, cell, width in row).rstrip() for row in cells]


def token_count(tokens: float) -> str:
    power = min(4, int(math.log10(max(1, tokens * 1.0005))) // 3)
    return f"{tokens / 1000**power:.3g}{' KMBT'[power]}".rstrip()


def stage_table(rows: list[StageRow]) -> list[str]:
    def cells(row: StageRow, room: int) -> list[str]:
        more = f" +{len(row.data) - 1}" * (len(row.data) > 1)
        data = shortened(PurePath(row.data[0]).name, room - len(more)) + more if row.data else ""
        numbers = [figure(value) if value else "" for value in (row.devices, row.memory_gib)]
        numbers.append("" if not row.hours else "<0.01" if row.hours < 0.01 else figure(round(row.hours, 2)))
        return [shortened(row.stage, 24), data, token_count(row.tokens) if row.tokens else "", *numbers, row.verdict]

    def lines(room: int) -> list[str]:
        headers = ["stage", "data", "tokens", "devices", "GiB each", "hours", "verdict"]
        return aligned([headers, *(cells(row, room) for row in rows)], left=(0, 1, 6))

    rooms = range(WIDTH // 2, MIN_DATA_WIDTH, -1)
    return lines(next((room for room in rooms if max(map(len, lines(room))) <= WIDTH), MIN_DATA_WIDTH))


def _jobs(status: dict[str, Any]) -> str:
    states = Counter(job["state"].lower() for job in status["jobs"])
    jobs = ", ".join(f"{count} {state}" for state, count in states.items())
    return f" Jobs: {jobs}. {figure(status['gpu_hours'])} GPU-hours are billed." if states else ""


def _attention(status: dict[str, Any]) -> Iterator[str]:
    """Say what runs or waits now, and what needs the user."""
    steps, name = status["steps"], status["name"]
    running = [step for step in steps if step["state"] == "running"]
    for step in running[:3] or [step for step in steps if step["state"] == "queued"][:1]:
        yield f"{step['name']} is {step['state']}{': ' * bool(step['detail'])}{step['detail']}"
    for step in [step for step in steps if step["state"] == "failed"][:1]:
        yield f"{step['name']} failed: {step['detail']}\n`posttrain logs {name}` has its log. Running again resumes."
    for stage, gate in status["gates"].items():
        if gate["verdict"] == "fail":
            failed = [check["summary"] for check in gate["checks"] if check["verdict"] == "fail"]
            more = f" (and {len(failed) - 1} more, which --gates shows)" * (len(failed) > 1)
            yield f"The gate after {stage} stopped the run{': ' * bool(failed)}{''.join(failed[:1])}{more}"
            yield f"Change the stage, or accept the loss with --override {stage} --reason TEXT."
    if status["state"] in ("cancelled", "unfinished"):
        yield "Running the recipe again goes on from here."


def _scores(status: dict[str, Any], room: int) -> list[str]:
    """Show all scores if they fit. Otherwise keep the base and the latest model, and the scores that moved most."""
    headers, rows, caption = score_rows(status)
    if len(whole := [*aligned([headers, *rows]), caption]) <= room and max(map(len, whole)) <= WIDTH:
        return whole
    every = status["scores"]
    first, last = next(iter(every)), [*(name for name in every if name in status["gates"])][-1:]
    kept = {name: every[name] for name in (first, *last)}
    means = [{name: score["mean"] or 0 for name, score in scores.items()} for scores in kept.values()]
    headers, rows, caption = score_rows(status | {"scores": kept})
    rows = [[shortened(row[0], 40), *row[1:]] for row in rows if row[0] in means[0]]
    moved = {shortened(name, 40): abs(means[-1].get(name, mean) - mean) for name, mean in means[0].items()}
    shown = sorted(rows, key=lambda row: -moved[row[0]])[: max(MIN_SCORES, room - 3)]
    which = f"These {len(shown)} of {counted(len(rows), 'score')} moved most. " * (len(shown) < len(rows))
    table = aligned([[shortened(each, 20) for each in headers], *(row for row in rows if row in shown)])
    return [*table, caption, f"{which}--verbose shows every score of every model."]


def status_overview(status: dict[str, Any], rows: list[StageRow], closing: list[str]) -> str:
    total = f"Total: {duration(3600 * sum(row.hours or 0 for row in rows))} so far.{_jobs(status)}"
    head = [*wrapped([f"Run '{status['name']}': {status['state']}"]), *stage_table(rows), *wrapped([total])]
    tail = wrapped([*_attention(status), *closing])
    scored = status["scores"] and not status["smoke"]
    scores = ["", *_scores(status, HEIGHT - len(head) - len(tail) - 1)] if scored else []
    return "\n".join([*head, *scores, *tail])
