"""Estimate the layout, memory, time and billed GPU-hours that each stage will take."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from posttrain.plan.counts import count_rows, published_rows
from posttrain.plan.resources import devices_for, stage_of
from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.site import Site
from posttrain.recipe.stages import STAGE_KINDS, Stage
from posttrain.recipe.stages.base import FROZEN, TRAINING_MFU
from posttrain.sizing.cost import GPU_TFLOPS, sync_seconds, update_cost
from posttrain.sizing.dims import ModelDims
from posttrain.sizing.layout import Layout
from posttrain.sizing.memory import GIB, Devices
from posttrain.sizing.placement import learners_of, predict_memory
from posttrain.store.kinds import kind_of
from posttrain.store.results import Store
from posttrain.store.runs import RUNS, read_lock
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError

CPU_TFLOPS = 0.2
RECENT_RUNS = 20
# A run tells little about a model that is this many times larger or smaller.
MAX_SIZE_RATIO = 8


@dataclass(frozen=True)
class Estimate:
    stage: str
    devices: int
    micro_batch_tokens: int
    peak_memory_gib: float
    """The peak is for one device, with the longest row that the stage allows."""
    steps: int | None
    seconds_per_step: float
    hours: float | None
    gpu_hours: float | None
    basis: str
    layout: Layout
    communication_seconds: float | None
    """This part of an update's time goes to communication. It is None where the speed is that of an earlier run."""
    tokens: int | None


class _Speed(NamedTuple):
    speed_class: tuple[str, ...]
    name: str
    parameters: int
    cost: float  # Device-seconds for one token and one parameter.


def estimate(steps: list[Step], dims: ModelDims | None, site: Site, store: Store) -> list[Estimate]:
    trained = [step for step in steps if step.kind in STAGE_KINDS]
    earlier = _measured_speeds(site, store) if dims and trained else []
    return [_estimate(step, dims, site, store, earlier) for step in trained] if dims else []


def _estimate(step: Step, dims: ModelDims, site: Site, store: Store, earlier: list[_Speed]) -> Estimate:
    stage, devices, prepared = stage_of(step), devices_for(step, site), store.manifest(step.inputs["data"])
    layout, peak = predict_memory(dims, stage, devices)
    lengths = _prepared_lengths(prepared.result) if prepared else _assumed_lengths(stage, dims)
    tokens = _tokens_per_row(prepared.result) if prepared else sum(n * share for n, share in lengths.items())
    count = update_count(step, store)
    ratios = {run: run.parameters / dims.parameters for run in earlier if run.speed_class == _speed_class(step)}
    similar = [run for run, ratio in ratios.items() if 1 / MAX_SIZE_RATIO <= ratio <= MAX_SIZE_RATIO]
    if run := min(similar, key=lambda run: abs(math.log(ratios[run])), default=None):
        seconds = run.cost * _tokens_per_update(stage, tokens) * dims.parameters / devices.count
        basis, sending = f"the speed of {run.name}", None
    else:
        seconds, sending, basis = _assumed_speed(stage, dims, devices, layout, site, lengths)
    basis += "" if prepared else f", and {tokens:,.0f} tokens a row"
    hours = count * seconds / 3600 if count else None
    billing = devices.count * site.cluster.node.gpu_billing if site.cluster and devices.gpu else None
    billed = hours * billing if hours and billing else None
    sizes = devices.count, layout.budget, round(peak / GIB, 1)
    total = round(count * _tokens_per_update(stage, tokens)) if count else None
    return Estimate(step.stage, *sizes, count, seconds, hours, billed, basis, layout, sending, total)


def update_count(step: Step, store: Store) -> int | None:
    """Return the number of updates, or None if it depends on data that is not yet counted."""
    stage, prepared = stage_of(step), store.manifest(step.inputs["data"])
    if stage.steps:
        return stage.steps
    rows = prepared.result["train"] if prepared else _rows(stage)
    return stage.update_count(rows) if rows else None


def _speed_class(step: Step) -> tuple[str, ...]:
    """Return what two stages must have in common for the speed of one to predict that of the other."""
    rollouts = stage_of(step).rollouts
    frozen = sorted(fetched for name, fetched in step.inputs.items() if name.startswith(FROZEN))
    return "vllm" if rollouts and rollouts.uses_vllm else step.kind, "sampled" if rollouts else "stored", *frozen


def _tokens_per_row(prepared: dict[str, Any]) -> float:
    return float(sum(source["tokens"] for source in prepared["sources"]) / prepared["train"])


def _prepared_lengths(prepared: dict[str, Any]) -> dict[int, float]:
    """Map the mean length of each source's rows to their share of the stage's rows."""
    shares: dict[int, float] = defaultdict(float)
    for source in prepared["sources"]:
        if rows := source.get("examples", prepared["train"]):  # A `sample` step counts all its pairs as one source.
            shares[max(1, round(source["tokens"] / rows))] += rows / prepared["train"]
    return shares


def _assumed_lengths(stage: Stage, dims: ModelDims) -> dict[int, float]:
    """Map lengths to their shares of the rows. Only those of examples that are made from documents are known."""
    limit = stage.length_limit(dims.context)
    usual = limit - stage.assumed_reply_tokens if stage.has_prefixes else min(stage.row_tokens, limit)
    shares, rows = defaultdict(float, {usual: 1.0}), _rows(stage) or 0
    for source in (source for source in stage.data if source.documents and rows and not source.token_share):
        weights = sum(each.weight or 0 for each in stage.data)
        share = source.weight / weights if source.weight else (count_rows(source, stage.rows) or 0) / rows
        shares[usual] -= share
        for length in (lengths := source.example_lengths(limit)):
            shares[length] += share / len(lengths)
    return {length: share for length, share in shares.items() if share > 1e-9}


def _rows(stage: Stage) -> int | None:
    """Estimate a stage's rows. A source with a `token_share` is left out, since it usually adds few, long rows."""
    counts = [count_rows(each, stage.rows) or published_rows(each) for each in stage.data if not each.token_share]
    return sum(counts) if all(counts) else None


def _tokens_per_update(stage: Stage, per_row: float) -> float:
    """Assume that a reply uses all of `max_new_tokens`, and has two turns if there are tools."""
    return stage.batch_size * (
        per_row + (stage.rollouts.group_size * stage.assumed_reply_tokens if stage.rollouts else 0)
    )


def device_tflops(site: Site, gpu: bool) -> float:
    return ((site.cluster and site.cluster.node.gpu_tflops) or GPU_TFLOPS) if gpu else CPU_TFLOPS


def _assumed_speed(
    stage: Stage, dims: ModelDims, devices: Devices, layout: Layout, site: Site, lengths: dict[int, float]
) -> tuple[float, float, str]:
    """Return an update's seconds, the part of them that goes to communication, and what they assume."""
    tflops = device_tflops(site, devices.gpu)
    learners = learners_of(dims, stage, devices)
    rows = defaultdict(float, {length: stage.batch_size * share for length, share in lengths.items()})
    if rollouts := stage.rollouts:
        rows[stage.assumed_reply_tokens] += stage.batch_size * rollouts.group_size
    cost = update_cost(dims, stage, learners, layout, rows)
    # A forward pass is a third of the work of a forward and a backward pass, and of its communication.
    scale = 1 + sum(kind_of(kind).forward_passes for kind in stage.preliminary_steps) / 3
    share = stage.assumed_mfu if devices.gpu else TRAINING_MFU
    flops, sending = scale * cost.flops, scale * cost.communication_seconds
    if rollouts and rollouts.by_group:
        # Only decoding is slow, and here most tokens are the prompt's.
        replies = (
            stage.batch_size * rollouts.group_size * stage.assumed_reply_tokens / sum(n * k for n, k in rows.items())
        )
        share = 1 / (replies / share + (1 - replies) / TRAINING_MFU)
    if rollouts:
        # The samplers get the weights after each update. Without veRL, a device with no prompt samples nothing.
        sending += sync_seconds(dims, stage, learners, layout)
        flops *= learners.count / (devices.count if stage.on_verl else min(learners.count, stage.batch_size))
    # Recomputation and frozen models run at the speed of training, however slowly the stage samples.
    seconds = (flops / share + (cost.recomputed + cost.frozen) / TRAINING_MFU) / (tflops * 1e12) + sending
    mfu = flops / seconds / (tflops * 1e12)
    return seconds, sending, f"an assumed {mfu:.0%} of {tflops:g} TFLOP/s"


def _measured_speeds(site: Site, store: Store) -> list[_Speed]:
    """Return the speeds of the finished stages in the site's latest runs."""
    found = []
    for path in sorted(store.workdir.glob(f"{RUNS}/run.lock"), key=lambda path: -path.stat().st_mtime)[:RECENT_RUNS]:
        with suppress(InputError, OSError):
            lock = read_lock(path)
            for step in lock.steps if lock.site == site.name and not lock.smoke else []:
                with suppress(KeyError, TypeError, ValueError):  # The step is unfinished, or from another version.
                    found += [_measured_speed(step, lock.results, path.parent.name)] if step.kind in STAGE_KINDS else []
    return found


def _measured_speed(step: Step, results: dict[str, Any], run: str) -> _Speed:
    result = results[step.name]["result"]
    passes = [f"{step.stage}.{kind}" for kind in stage_of(step).preliminary_steps if kind_of(kind).forward_passes]
    before = sum(results[name]["environment"]["seconds"] for name in passes if name in results)
    seconds = result["speed"]["seconds"] + before / result["steps"]
    data = results.get(f"{step.stage}.sample") or results[f"{stage_of_trial(step.stage)}.prepare"]
    tokens = _tokens_per_update(stage_of(step), _tokens_per_row(data["result"]))
    parameters = result["speed"]["parameters"]
    cost = seconds * result["devices"] / tokens / parameters
    return _Speed(_speed_class(step), f"{run}'s {step.stage}", parameters, cost)


def layout_lines(estimates: list[Estimate]) -> list[str]:
    """Describe the layouts, with one line for all the stages that have the same."""
    stages = defaultdict(list)
    for each in estimates:
        stages[each.layout.summary].append(each.stage)
    return [f"Layout of {', '.join(names)}: {summary}." for summary, names in stages.items() if summary]
