"""Time `slerp`, `ties` and `dare_ties` on Llama checkpoints against mergekit, and compare every number.

Usage: merge_methods.py MERGEKIT-PYTHON
"""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from merge import WIDTHS, apart, measure, write_checkpoints
from sides import save

WEIGHTS, SCALE = [0.6, 0.4], 0.3
# Each has a method, a density and its rounds. mergekit's ties takes minutes. DARE draws nothing at a density of 1.
CASES = {
    "slerp": ("slerp", None, 3),
    "ties": ("ties", 0.5, 1),
    "dare_ties": ("dare_ties", 0.5, 3),
    "dare_ties at density 1": ("dare_ties", 1, 1),
}


def ours(method: str, density: float | None, folders: list[Path], out: Path) -> list[Any]:
    anchor, *models = folders
    own = [*models, f"--density={density}", f"--weights={WEIGHTS}"] if density else [models[0], f"--scale={SCALE}"]
    options = ["--method", method, "--anchor", anchor, "--site", "local", "--out", out]
    return [Path(sys.executable).with_name("posttrain"), "merge", *own, *options]


def theirs(python: Path, method: str, density: float | None, folders: list[Path], out: Path, dtype: str) -> list[Any]:
    anchor, *models = map(str, folders)
    recipe = {"merge_method": method, "base_model": anchor, "dtype": dtype, "out_dtype": "bfloat16"}
    if density:
        parameters = ({"weight": weight, "density": density} for weight in WEIGHTS)
        recipe["models"] = [{"model": model, "parameters": own} for model, own in zip(models, parameters, strict=True)]
    else:
        recipe |= {"models": [{"model": anchor}, {"model": models[0]}], "parameters": {"t": SCALE}}
    (path := out.with_suffix(".yaml")).write_text(json.dumps(recipe))
    return [python.with_name("mergekit-yaml"), path, out]


def agreement(anchor: Path, first: Path, second: Path) -> dict[str, Any]:
    """Return the share of equal numbers, and for each side the share and the mean size of its changes."""
    from safetensors.torch import load_file

    def load(folder: Path) -> dict[str, Any]:
        return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}

    start, *sides = map(load, (anchor, first, second))
    assert sides[0].keys() == sides[1].keys() == start.keys()

    def mean(function: Any, one: dict[str, Any], other: dict[str, Any]) -> float:
        total = sum(float(function(one[name].float(), other[name].float()).sum()) for name in start)
        return round(total / sum(each.numel() for each in start.values()), 7)

    return {
        "same": mean(lambda a, b: a == b, *sides),
        "changed": [mean(lambda a, b: a != b, side, start) for side in sides],
        "mean_change": [mean(lambda a, b: (a - b).abs(), side, start) for side in sides],
    }


def case(root: Path, python: Path, folders: list[Path], method: str, density: float | None, rounds: int) -> Any:
    commands = {"posttrain": ours(method, density, folders, root / "posttrain")}
    for dtype in ("float32", "bfloat16"):
        commands[f"mergekit-{dtype}"] = theirs(python, method, density, folders, root / f"mergekit-{dtype}", dtype)
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, words in commands.items():
            shutil.rmtree(root / name, ignore_errors=True)
            runs[name].append(measure(words))
            print(f"{method}, {name}: {runs[name][-1][0]:.1f} s, {runs[name][-1][1]:.2f} GB", flush=True)
    result: dict[str, Any] = {}
    for name, measured in runs.items():
        seconds, peaks = zip(*measured, strict=True)
        result[name] = {"seconds": round(statistics.median(seconds), 2), "peak_gb": round(max(peaks), 2)}
    quickest = min(result[name]["seconds"] for name in runs if name != "posttrain")
    result["speedup"] = round(quickest / result["posttrain"]["seconds"], 2)
    return result | apart(agreement, folders[0], root / "posttrain", root / "mergekit-float32")


def main(python: str) -> None:
    with tempfile.TemporaryDirectory() as root:
        folders = apart(write_checkpoints, Path(root), WIDTHS["small"], 3)
        results = {name: case(Path(root), Path(python).absolute(), folders, *own) for name, own in CASES.items()}
    print(json.dumps(results, indent=1))
    save("merge_methods", results)
    drawn = results["dare_ties"]
    targets = {
        "twice mergekit's speed": all(each["speedup"] >= 2 for each in results.values()),
        "under 1 GB": all(each["posttrain"]["peak_gb"] < 1 for each in results.values()),
        "mergekit's result": all(each["same"] > 0.999 for each in results.values() if each is not drawn),
        "mergekit's draws": all(abs(drawn[key][0] / drawn[key][1] - 1) < 1e-3 for key in ("changed", "mean_change")),
    }
    if missed := [name for name, met in targets.items() if not met]:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
