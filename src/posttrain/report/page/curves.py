"""This module reads the stages' metrics, also while they train, and lays out the charts that the templates draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from posttrain.recipe.schema import BASE
from posttrain.report.metrics import read_metrics
from posttrain.report.page.snapshot import Snapshot, figure
from posttrain.store.coordination import Notes
from posttrain.store.kinds import STEP_KINDS
from posttrain.store.spec import Step

WIDTH, HEIGHT = 260, 140
LEFT, RIGHT, TOP, BOTTOM = 44, 246, 8, 120
MAX_DOTS = 24
SHOWN = {name: kind.curves for name, kind in STEP_KINDS.items() if kind.curves}
POINTS, TRIAL_POINTS, COLOURS = 120, 60, 6
# This is more than float32 holds, and little enough that sums stay finite.
LARGEST = 1e100


@dataclass
class Series:
    steps: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Line:
    """This is a downsampled series. Each point keeps the extremes of its updates, so that no spike is lost."""

    style: str
    points: list[tuple[float, float, float, float]]
    """A point is an update's number, and the mean, least and greatest value."""
    banded: bool = False
    dotted: bool = False

    @property
    def extent(self) -> list[float]:
        return [value for point in self.points for value in (point[2:] if self.banded else point[1:2])]


def downsample(series: Series, most: int) -> list[tuple[float, float, float, float]]:
    size, points = max(1, math.ceil(len(series.steps) / most)), []
    for start in range(0, len(series.steps), size):
        steps, values = series.steps[start : start + size], series.values[start : start + size]
        points.append(((steps[0] + steps[-1]) / 2, math.fsum(values) / len(values), min(values), max(values)))
    return points


def ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Return three to six round values that enclose the range."""
    if high - low <= max(1e-2 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-20 else 1
        low, high = (max(0, low - margin) if low >= 0 else low - margin), high + margin
    rough = max((high - low) / 4, smallest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [gap * number for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _short(step: float) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k" if step >= 1e4 else f"{step:,.0f}"


def draw(lines: Sequence[Line], last_step: float) -> dict[str, Any]:
    values = [value for line in lines for value in line.extent]
    levels, last_step = ticks(min(values), max(values)), max(1, last_step)
    small = 1 if max(map(abs, levels)) < 0.01 else 0  # The whole axis uses one notation.

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def drawn(line: Line) -> dict[str, Any]:
        middle = [(x(step), y(mean)) for step, mean, _, _ in line.points]
        edge = [(x(step), y(most)) for step, _, _, most in line.points]
        edge += [(x(step), y(least)) for step, _, least, _ in reversed(line.points)]
        spread = line.banded and any(least < most for _, _, least, most in line.points)
        return {
            "style": line.style,
            "path": _path(middle),
            "band": _path(edge) if spread else "",
            "dots": middle if len(middle) <= (MAX_DOTS if line.dotted else 1) else [],
        }

    return {
        "box": f"0 0 {WIDTH} {HEIGHT}",
        "left": LEFT,
        "right": RIGHT,
        "bottom": BOTTOM,
        "levels": [(y(level), figure(level, 4, small)) for level in levels],
        "steps": [(x(step), _short(step)) for step in ticks(0, last_step, smallest=1) if step <= last_step],
        "lines": [drawn(line) for line in lines],
    }


def _path(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


@dataclass
class MetricHistory:
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    last_step: int = 0
    not_finite: dict[str, int] = field(default_factory=dict)
    """This holds the first update at which each metric was not finite."""

    def add(self, line: dict[str, Any], names: list[str]) -> None:
        step = line["step"]
        self.last_step = max(self.last_step, step)
        for name in names:
            if not isinstance(value := line.get(name), int | float):
                continue
            if abs(value) < LARGEST:
                self.series[name].steps.append(step)
                self.series[name].values.append(value)
            else:
                self.not_finite.setdefault(name, step)


def _read(seen: Snapshot, step: Step) -> MetricHistory:
    store, done = seen.run.store, seen.done.get(step.id)
    before = done.result.get("before") if done else Notes(store.work(step.id).scratch).read_note("before")
    found, names = MetricHistory(), [prefix + name for name in SHOWN[step.kind] for prefix in ("", "val_")]
    found.add((before or {}) | {"step": 0}, names)
    for line in read_metrics(store, step, bool(done)):
        found.add(line, names)
    return found


def stage_curves(seen: Snapshot) -> list[dict[str, Any]]:
    trained = [(name, seen.steps_of(name, kind)) for name in [BASE, *seen.stages] for kind in SHOWN]
    # A generated base's curve is shown only until a stage has one.
    found = [stage for name, steps in trained if steps and (stage := _stage(seen, name, steps))]
    return [stage for stage in found if stage["name"] != BASE] or found


def _stage(seen: Snapshot, name: str, steps: list[Step]) -> dict[str, Any] | None:
    trials, kept = seen.trials(name), seen.kept_trial(name)
    kind, written = steps[0].kind, seen.stages.get(name, {})
    styles = {trial["name"]: f"c{number % COLOURS}" for number, trial in enumerate(trials)}
    lines: dict[str, list[Line]] = {metric: [] for metric in SHOWN[kind]}
    latest: dict[str, float] = {}
    last_step, notes = 0, []
    for step in sorted(steps, key=lambda step: step.stage == kept):
        found = _read(seen, step)
        last_step = max(last_step, found.last_step)
        notes += [f"{key} of {step.stage} is not finite at update {at:,}." for key, at in found.not_finite.items()]
        style = styles.get(step.stage, "c0") + " beaten" * (kept not in (None, step.stage))
        for metric, series in found.series.items():
            lines[metric.removeprefix("val_")].append(_line(metric, series, style, bool(trials)))
            if step.stage in (name, kept) and series.steps[-1]:
                latest[metric] = series.values[-1]
    if not last_step:
        return None
    charts = [
        draw(own, last_step) | {"metric": metric, "last": latest.get(metric), "val": latest.get(f"val_{metric}")}
        for metric, own in ((metric, sorted(own, key=lambda line: line.dotted)) for metric, own in lines.items())
        if own
    ]
    return {
        "name": name if written.get("kind", kind) == kind else f"{name}.{kind}",
        "start": written.get("from"),
        "steps": last_step,
        "finished": all(step.id in seen.done for step in steps),
        "charts": charts,
        "legend": [trial | {"style": styles[trial["name"]], "kept": trial["name"] == kept} for trial in trials],
        "notes": notes,
    }


def _line(metric: str, series: Series, style: str, swept: bool) -> Line:
    points = downsample(series, TRIAL_POINTS if swept else POINTS)
    if metric.startswith("val_"):
        return Line(f"{style if swept else 'c1'} dashed", points, dotted=True)
    return Line(style, points, banded=not swept)
