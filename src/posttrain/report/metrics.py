"""These functions read the metrics of a step that trains, also while it runs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from posttrain.store.results import Store
from posttrain.store.spec import Step

METRICS = "metrics.jsonl"


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a metrics file, and skip a line that a kill has cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                    yield line


def read_metrics(store: Store, step: Step, finished: bool) -> Iterator[dict[str, Any]]:
    work = store.work(step.id)
    # A step that can resume keeps its metrics in its scratch folder until it ends.
    unfinished = work.scratch if (work.scratch / METRICS).exists() else work.out
    return read_lines((store.folder(step.id) if finished else unfinished) / METRICS)
