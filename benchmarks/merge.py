"""Time the average of five Llama checkpoints against mergekit and a plain read.

Usage: merge.py MERGEKIT-PYTHON
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from sides import save

CHECKPOINTS, ROUNDS = 5, 3
# Twice the width makes each tensor, and so each checkpoint, four times as large.
WIDTHS = {"small": 2048, "large": 4096}
NEEDS_GB = 30
SAMPLE = 101
"""One number in so many is compared."""
READ = """
import sys
buffer = bytearray(1 << 21)
for name in sys.argv[1:]:
    with open(name, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def write_checkpoints(root: Path, width: int, count: int = CHECKPOINTS) -> list[Path]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from posttrain.model.tiny import make_tokenizer

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width * 16}
    config = LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=16)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu")
    folders = [root / f"checkpoint-{step}" for step in range(1, count + 1)]
    torch.manual_seed(0)
    # Drawing every number would take longer than all the merges.
    torch.set_num_threads(1)
    pool = (0.02 * torch.randn(1 << 24)).bfloat16()
    for folder in folders:
        for parameter in model.parameters():
            for part in parameter.data.view(-1).split(1 << 23):
                part.copy_(pool[int(torch.randint(1 << 23, ())) :][: len(part)])
        model.save_pretrained(folder, max_shard_size="2GB")
        make_tokenizer(["a few words"], None).save_pretrained(folder)
    os.sync()
    return folders


def agreement(folders: list[Path], outputs: dict[str, Path]) -> dict[str, Any]:
    """Sample each tensor, and return how many numbers equal ours and how far each side is from the mean in fp64."""
    import torch
    from safetensors.torch import load_file

    def load(folder: Path) -> dict[str, Any]:
        return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}

    inputs, sides = list(map(load, folders)), {name: load(folder) for name, folder in outputs.items()}
    assert all(side.keys() == inputs[0].keys() for side in sides.values())

    def sample(tensors: dict[str, Any]) -> Any:
        return torch.cat([tensors[name].view(-1)[::SAMPLE] for name in inputs[0]]).double()

    exact, ours = sum(map(sample, inputs)) / len(inputs), sample(sides["posttrain"])
    nearest = (exact.to(torch.bfloat16) - exact).abs()
    return {
        name: {
            "same_as_ours": round(float((values == ours).double().mean()), 5),
            "most_beyond_rounding": float(((values - exact).abs() - nearest).max()),
        }
        for name, values in zip(sides, map(sample, sides.values()), strict=True)
    }


def apart(function: Any, *arguments: Any) -> Any:
    """A child's peak memory starts from its parent's, so this process stays small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def measure(words: list[Any]) -> tuple[float, float]:
    """Return the seconds and peak GB of a whole command."""
    os.sync()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            sys.exit(f"{words[0]} failed:\n{log.read()[-3000:]}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def mergekit(python: Path, folders: list[Path], out: Path, dtype: str) -> list[Any]:
    models = [{"model": str(folder), "parameters": {"weight": 1.0}} for folder in folders]
    recipe = out.with_suffix(".yaml")
    recipe.write_text(json.dumps({"merge_method": "linear", "models": models, "dtype": dtype, "out_dtype": "bfloat16"}))
    return [python.with_name("mergekit-yaml"), recipe, out]


def case(root: Path, width: int, peer: Path | None) -> dict[str, Any]:
    folders = apart(write_checkpoints, root, width)
    files = [path for folder in folders for path in folder.glob("*.safetensors")]
    ours = [Path(sys.executable).with_name("posttrain"), "merge", *folders, "--site", "local"]
    commands = {"reading": [sys.executable, "-c", READ, *files], "posttrain": [*ours, "--out", root / "posttrain"]}
    if peer:
        commands["mergekit-bfloat16"] = mergekit(peer, folders, root / "mergekit-bfloat16", "bfloat16")
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    # The sides take turns. The first round warms them up, except for files too large to stay cached.
    for _ in range(1 + ROUNDS if peer else 1):
        for name, words in commands.items():
            shutil.rmtree(root / name, ignore_errors=True)
            runs[name].append(measure(words))
            print(f"{name}: {runs[name][-1][0]:.1f} s, {runs[name][-1][1]:.2f} GB", flush=True)
    if peer:
        # Once, to compare the numbers.
        runs["mergekit-float32"] = [measure(mergekit(peer, folders, root / "mergekit-float32", "float32"))]
    result: dict[str, Any] = {"checkpoint_gb": round(sum(path.stat().st_size for path in files) / CHECKPOINTS / 1e9, 2)}
    for name, measured in runs.items():
        seconds, peaks = zip(*measured[-ROUNDS:], strict=True)
        result[name] = {"seconds": round(statistics.median(seconds), 2), "peak_gb": round(max(peaks), 2)}
        result[name]["runs"] = [round(each, 2) for each in seconds]
    if peer:
        quickest = min(result[name]["seconds"] for name in runs if name.startswith("mergekit"))
        result["speedup"] = round(quickest / result["posttrain"]["seconds"], 2)
        result["agreement"] = apart(agreement, folders, {name: root / name for name in runs if name != "reading"})
    return result


def main(python: str) -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < NEEDS_GB * 1e9:
        sys.exit(f"This needs {NEEDS_GB} GB in {tempfile.gettempdir()}. Set TMPDIR to another folder.")
    version = [python, "-c", "from importlib.metadata import version; print(version('mergekit'))"]
    results: dict[str, Any] = {"mergekit": subprocess.check_output(version, text=True).strip()}
    for name, width in WIDTHS.items():
        with tempfile.TemporaryDirectory() as root:
            results[name] = case(Path(root), width, Path(python).absolute() if name == "small" else None)
        print(name, json.dumps(results[name], indent=1), flush=True)
    save("merge", results)
    agreed = results["small"]["agreement"]
    targets = {
        "twice mergekit's speed": results["small"]["speedup"] >= 2,
        "under 1 GB": all(results[name]["posttrain"]["peak_gb"] < 1 for name in WIDTHS),
        "mergekit's result": agreed["mergekit-float32"]["same_as_ours"] > 0.999,
        "the mean in fp64": agreed["posttrain"]["most_beyond_rounding"] < 1e-7,
    }
    if missed := [name for name, met in targets.items() if not met]:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
