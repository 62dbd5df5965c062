"""This module selects the checkpoints of a merge and computes their weights. A checkpoint's `step` is its number."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from posttrain.recipe.merge import SPARSE, MergeOptions, update_range
from posttrain.utils.errors import InputError

NUMBERED = re.compile(r"(?:checkpoint-|iter_)([0-9]+)")
# Each gives the share of the learning rate that is left, from the start of a decay at 0 to its end at 1.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda time: 1 - time,
    "cosine": lambda time: (1 + math.cos(math.pi * time)) / 2,
    "1-sqrt": lambda time: 1 - math.sqrt(time),
}


@dataclass
class Selected:
    step: int | None
    copies: list[Path]  # A merge verifies that these folders are identical, and counts one.


def _find_by_step(trees: Iterable[Path]) -> dict[int, list[Path]]:
    """Return the `checkpoint-N` and `iter_N` folders for each N. One that is reached by two paths is listed once."""
    found: dict[int, dict[Path, Path]] = {}
    for tree in trees:
        if not tree.is_dir():
            raise InputError(f"The folder {tree} does not exist.")
        numbered = [(match, path) for path in sorted(tree.iterdir()) if (match := NUMBERED.fullmatch(path.name))]
        if not numbered:
            raise InputError(f"{tree} holds no checkpoint-N or iter_N folders. Name the folder that holds them.")
        for match, path in numbered:
            found.setdefault(int(match[1]), {}).setdefault(path.resolve(), path)
    return {step: list(found[step].values()) for step in sorted(found)}


def chosen_steps(available: Iterable[int], options: MergeOptions, where: str) -> list[int]:
    steps = sorted(set(available))
    if not steps:
        raise InputError(f"There are no checkpoints in {where}.")
    wanted = list(update_range(options.steps)) if options.steps else _last(steps, options, where)
    if missing := sorted(set(wanted) - set(steps)):
        lacking = f"Checkpoint {missing[0]} is" if len(missing) == 1 else f"Checkpoints {_format_steps(missing)} are"
        fix = "" if options.steps or options.every else " If that is meant, choose with `steps` or `every`."
        raise InputError(f"{lacking} missing from {where}. Those there are {_format_steps(steps)}.{fix}")
    return wanted


def select_checkpoints(paths: list[Path], options: MergeOptions) -> list[Selected]:
    if not options.by_step:
        return _as_named(paths, options)
    found = _find_by_step(paths)
    return [Selected(step, found[step]) for step in chosen_steps(found, options, " and ".join(map(str, paths)))]


def _as_named(paths: list[Path], options: MergeOptions) -> list[Selected]:
    """Sort numbered folders by their numbers, since a shell lists checkpoint-1000 before checkpoint-500."""
    steps = [(int(match[1]), path) for path in paths if (match := NUMBERED.fullmatch(path.name))]
    numbered = dict(steps)
    # The same number from several runs is a model soup. A repeated number among others means that trees overlap.
    if 1 < len(numbered) < len(steps) and isinstance(options.weights, str):
        twice = next(step for step, path in steps if numbered[step] is not path)
        raise InputError(
            f"Checkpoint {twice} is named twice. Name the trees with `steps` or `last`, or give each a weight."
        )
    if len(numbered) == len(paths) and isinstance(options.weights, str):
        return [Selected(step, [numbered[step]]) for step in sorted(numbered)]
    return [Selected(None, [path]) for path in paths]


def _last(steps: list[int], options: MergeOptions, where: str) -> list[int]:
    count, newest = options.last or len(steps), steps[-1]
    if options.every:
        if (first := newest - (count - 1) * options.every) < 0:
            raise InputError(
                f"{count} checkpoints, {options.every} updates apart, do not fit before checkpoint {newest}, "
                f"the newest in {where}."
            )
        return list(range(first, newest + 1, options.every))
    if len(steps) < count:
        raise InputError(f"The last {count} checkpoints are asked for, but {where} has only {_format_steps(steps)}.")
    chosen = steps[-count:]
    if not (spacing := _spacing(steps, count)):
        return chosen
    # Only the final checkpoint may be off the spacing, since training can end at any update.
    holes = {step for low, high in pairwise(chosen) for step in range(low, high, spacing)[: count + 1]}
    return sorted({*chosen, *holes})


def _spacing(steps: list[int], count: int) -> int | None:
    """Return the regular spacing of the last checkpoints and the one before, ignoring holes and the final gap."""
    gaps = [high - low for low, high in pairwise(steps[-count - 1 : -1])]
    if gaps and len(steps) <= count and steps[0] > 0:
        # With no earlier checkpoint, the start of training may show the spacing, as in 10, 30, 40.
        gaps += [steps[0]] if steps[0] == steps[-1] - steps[-2] else []
    return min(gaps) if gaps and not any(gap % min(gaps) for gap in gaps) else None


def _format_steps(steps: list[int]) -> str:
    return ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-8:]]))


def coefficients(options: MergeOptions, count: int, steps: list[int] | None = None) -> tuple[list[float], float]:
    """Return each checkpoint's factor, oldest first, and the anchor's. For a linear method they add up to 1."""
    if count < 1:
        raise InputError("A merge needs at least one checkpoint.")
    weights = _weights(options, count, steps)
    if options.method == "slerp" and count > 2:
        raise InputError(f"slerp goes between two models, and {count} are named. Average some of them first.")
    if options.method == "slerp" and count == 2:
        return [1 - options.scale_or_default, options.scale_or_default], 0
    if options.method == "ties" and (min(weights) < 0 or not any(weights)):
        raise InputError("ties divides by the sum of the weights, so they cannot be negative or all zero.")
    if options.method in SPARSE:
        return weights, 1
    if options.method == "task_arithmetic":
        factors = [weight * options.scale_or_default for weight in weights]
        return factors, 1 - sum(factors)
    if min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise InputError(
            f"The weights of an average cannot be negative or all zero: {', '.join(f'{each:g}' for each in weights)}. "
            "To subtract a model, use the method task_arithmetic."
        )
    scale = options.scale_or_default
    total = math.fsum(weights)
    return [scale * weight / total for weight in weights], 1 - scale


def _weights(options: MergeOptions, count: int, steps: list[int] | None) -> list[float]:
    if options.weights == "uniform":
        return [1.0] * count
    if isinstance(options.weights, str):
        return _decay_weights(DECAYS[options.weights], steps or list(range(count)))
    if len(options.weights) != count:
        raise InputError(f"There are {len(options.weights)} weights for {count} checkpoints. Give one for each.")
    return options.weights


def _decay_weights(decay: Callable[[float], float], steps: list[int]) -> list[float]:
    """Return the weights that imitate a decay of the learning rate, as in warmup-stable-merge (arXiv 2507.17634).

    An update is in every later checkpoint, so it gets the sum of their weights. The decay runs from half a gap before
    the first checkpoint to half a gap after the last, which makes a linear decay the plain mean, as in the paper.
    """
    if len(steps) == 1:
        return [1.0]
    gap = (steps[-1] - steps[0]) / (len(steps) - 1)
    times = [((low + high + gap) / 2 - steps[0]) / (gap * len(steps)) for low, high in pairwise(steps)]
    return [before - after for before, after in pairwise([1.0, *map(decay, times), 0.0])]
