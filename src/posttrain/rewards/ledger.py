"""A judge's calls and verdicts, kept in a file so that a requeued job neither pays twice nor forgets its cap."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


class Ledger:
    def __init__(self, path: Path | None) -> None:
        self.path, self.calls = path, 0
        self.verdicts: dict[str, list[float]] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else []:
            with suppress(ValueError):  # A kill can cut a line short.
                self._take(json.loads(line))

    def count_call(self) -> None:
        self._record({})

    def keep(self, key: str, scores: list[float]) -> None:
        self._record({"key": key, "scores": scores})

    def _take(self, entry: dict[str, Any]) -> None:
        if entry:
            self.verdicts[entry["key"]] = entry["scores"]
        else:
            self.calls += 1

    def _record(self, entry: dict[str, Any]) -> None:
        self._take(entry)
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps(entry)}")
