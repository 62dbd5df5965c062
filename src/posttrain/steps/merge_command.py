"""This runs `posttrain merge`, outside any run. A new host starts this module by name in old images."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

from posttrain.merge.merge import merge
from posttrain.merge.selection import Selected
from posttrain.recipe.merge import MergeOptions
from posttrain.redaction.streams import filter_command
from posttrain.utils.errors import PosttrainError

NOTES = {
    "copied": "Tensors that are not floating point, copied from the newest",
    "carried": "Tensors that training does not load, carried along",
    "adapted": "Tensors that the adapter changed",
    "left_out": "Tensors of the optimiser and other training state, left out",
}


def merge_command(picks: list[Any], blend: dict[str, Any], out: str, others: dict[str, str], as_json: bool) -> None:
    # Slurm ends a job with this signal, and the partial output can be terabytes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    chosen = [Selected(step, list(map(Path, copies))) for step, copies in picks]
    folders: dict[str, Any] = {role: Path(path) for role, path in others.items()}
    summary = merge(chosen, MergeOptions(**blend), Path(out), progress=_show_progress, **folders)
    summary["sources"] = [str(pick.copies[0]) for pick in chosen]
    print(json.dumps(summary, indent=1) if as_json else "\n".join(_lines(summary, chosen, others.get("anchor"), out)))
    if summary["format"] != "megatron" and not summary["loadable"]:
        print(
            "Warning: no input has both a config and a tokenizer. Name a model that has with --like.", file=sys.stderr
        )


def _show_progress(done: int, total: int, unit: str) -> None:
    if sys.stderr.isatty() and total:
        print(f"\r{done / total:.0%}" if done < total else "\r    \r", end="", file=sys.stderr, flush=True)


def _lines(summary: dict[str, Any], picks: list[Selected], anchor: str | None, out: str) -> list[str]:
    lines = [summary["settings"]] if "settings" in summary else []
    factor = "" if lines else f"{summary['anchor_factor']:.4f}"
    lines += [f"{factor:>8}  {anchor} (the anchor)"] if anchor else []
    for factor, pick in zip(summary["factors"], picks, strict=True):
        lines += [f"{factor:8.4f}  {pick.copies[0]}", *(f"{'':8}  bit-identical: {copy}" for copy in pick.copies[1:])]
    lines += [f"{note}: {summary[key]:,}" for key, note in NOTES.items() if summary[key]]
    return [*lines, f"Wrote {summary['tensors']:,} tensors, {summary['bytes'] / 1e9:.2f} GB, to {out}"]


if __name__ == "__main__":
    filter_command()
    try:
        merge_command(**json.loads(sys.argv[1]))
    except (PosttrainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "status", PosttrainError.status))
    except KeyboardInterrupt:
        sys.exit(130)
