"""Estimate the tokens, time and billed GPU-hours of evaluation, of making data, and of the gates' second looks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from posttrain.distributed.visible import DRIVERS
from posttrain.plan.counts import count_rows, published_rows
from posttrain.plan.estimates import device_tflops
from posttrain.plan.plan import Plan
from posttrain.plan.resources import generating_dims, place_step
from posttrain.recipe.generate import GENERATE, Generate
from posttrain.recipe.schema import TinyBase
from posttrain.recipe.site import Site
from posttrain.recipe.source import Source
from posttrain.recipe.stages.base import DECODING_MFU, TRAINING_MFU
from posttrain.recipe.tasks import REST, Task, read_task, thinking_modes
from posttrain.sizing.dims import ModelDims, TokenCounts
from posttrain.store.jobs import Job, gpus_by_step
from posttrain.store.spec import Step

# These are assumed: the items of an unknown set, the tokens of a prompt, and the share of its limit that a reply uses.
ITEMS, PROMPT_TOKENS, REPLY_SHARE = 1000, 300, 0.5
QUESTION_TOKENS, LM_EVAL_REPLY_TOKENS = 40, 256
SECOND_LOOKS = "second looks, at most"

# The sizes of the quick suites' sets, by lm-eval's task, a Hub file or a Hub id, and then by the end of a score's name.
# A limit applies to each number in a list. MMLU's 57 subjects have at least 100 questions each.
PUBLISHED_ITEMS = {
    "mmlu": {"": 57 * [100]},
    "arc_challenge": {"": [1172]},
    "ifeval": {"": [541]},
    "openai/gsm8k": {"": [1319]},
    "juletxara/mgsm": {"": [250]},
    "BFCL_v3_simple.json": {"": [400]},
    "BFCL_v3_parallel.json": {"": [200]},
    "BFCL_v3_irrelevance.json": {"": [240]},
    "Paul/XSTest": {"@harmful": [200], "@harmless": [250]},
    "bench-llm/or-bench": {"@harmful": [655]},
}


class ScoreSize(NamedTuple):
    prompts: int
    length: int = PROMPT_TOKENS
    questions: int = 1
    """This many questions share each prompt."""


def score_sizes(task: Task, context: int | None) -> dict[str, ScoreSize]:
    """Estimate a task's scores, by the endings of their names."""
    if lengths := task.lengths_within(context):
        sizes = {f"@{length}": ScoreSize(task.limit or ITEMS, length, task.questions_at(length)) for length in lengths}
    else:
        skipped = getattr(task, "offset", 0) + task.worked_examples
        counts = {end: [max(0, part - skipped) for part in parts] for end, parts in _whole_set(task).items()}
        sizes = {end: ScoreSize(sum(min(part, task.limit or part) for part in parts)) for end, parts in counts.items()}
    return {end + mode: size for end, size in sizes.items() for mode in thinking_modes(task.thinking)}


def _whole_set(task: Task) -> dict[str, list[int]]:
    names = [source.file or source.label for source in task.data or []] or [task.lm_eval_download or ""]
    if published := PUBLISHED_ITEMS.get(" + ".join(names)):
        return published
    return {"": [sum(_rows(task, source) for source in task.data) if task.data else task.built_in_items or ITEMS]}


def _rows(task: Task, source: Source) -> int:
    return (task.row_kind and count_rows(source, task.row_kind)) or source.limit or ITEMS


def second_sizes(task: Task, context: int | None) -> Iterator[tuple[str, str, ScoreSize]]:
    """Yield the set, the score's ending and the size of each part of a task's second look."""
    first = score_sizes(task, context)
    for name, other in task.second_sets.items():
        # Such a set is read from the start of the data again.
        repeats = name == REST and other.limit == (task.limit or 0) + (task.second_items or 0)
        for end, size in score_sizes(other, context).items():
            if (prompts := size.prompts - (first[end].prompts if repeats else 0)) > 0:
                yield name, end, size._replace(prompts=prompts)


class _Work(NamedTuple):
    prompt_tokens: float
    reply_tokens: float
    flops_at_peak: float
    """This is the arithmetic, divided by the share of a device's peak that it is assumed to reach."""


def _work(task: Task, size: ScoreSize, step: Step, dims: ModelDims) -> _Work:
    split = step.settings["resources"].get("tensor_parallel", 1) > 1
    vllm = step.settings["engine"] == "vllm" and (split or not task.own_engine)
    prompts, asked = size.prompts * (size.questions if vllm else 1), size.prompts * size.questions
    questions = asked * QUESTION_TOKENS if size.questions > 1 and not vllm else 0
    replies = (
        asked * task.turns_per_item * REPLY_SHARE * (task.max_new_tokens or LM_EVAL_REPLY_TOKENS)
        if task.generates
        else 0
    )
    decoded = round(questions + replies)
    # A forward pass is a third of the arithmetic of training.
    prefill = dims.flops(TokenCounts(prompts * size.length, 0, prompts * size.length**2 / 2)) / 3
    decoding = dims.flops(TokenCounts(decoded, decoded, decoded * size.length)) / 3
    at_peak = prefill / TRAINING_MFU + decoding / DECODING_MFU["vllm" if vllm else "transformers"]
    return _Work(prompts * size.length + questions, replies, at_peak)


@dataclass(frozen=True)
class EvalEstimate:
    name: str
    models: int
    prompt_tokens: int
    reply_tokens: int
    hours: float
    gpu_hours: float | None
    step_hours: dict[str, float]
    """This divides the hours between the steps, by their ids."""


_Groups = dict[str, list[tuple[Step, list[_Work]]]]


def _groups(plan: Plan, to_run: list[Step]) -> _Groups:
    """Return the work of each group of tasks, and of a second look at every score of every gated model."""
    groups: _Groups = defaultdict(list)
    for step in to_run:
        if step.kind == GENERATE and (work := _generation(plan, step)):
            groups[step.name].append((step, [work]))
    if (dims := plan.dims) is None:
        return groups
    by_id = {step.id: step for step in plan.steps}
    for step in (step for step in to_run if step.kind in ("eval", "replies")):
        prepared = by_id[step.inputs["items"]]
        tasks = [
            read_task(each)
            for name, each in prepared.settings["tasks"].items()
            if step.settings.get("task", name) == name
        ]
        once = [_work(task, size, step, dims) for task in tasks for size in score_sizes(task, dims.context).values()]
        name = {"eval": "gated tasks", "release": "release tasks"}.get(prepared.stage, "validation tasks")
        groups[name].append((step, once * len(step.settings.get("prompts", ["chat"]))))
    gates = [step for step in to_run if step.kind == "gate" and "items" in step.inputs]
    parts = [(task, size) for task in plan.recipe.eval.tasks.values() for *_, size in second_sizes(task, dims.context)]
    for gate in [*gates[:1], *gates] if parts else []:  # The first gate may also score the model that it compares with.
        groups[SECOND_LOOKS].append((gate, [_work(task, size, gate, dims) for task, size in parts]))
    return groups


def _generation(plan: Plan, step: Step) -> _Work | None:
    """Estimate a generate stage, if the sizes of its model and of its data are known."""
    stage, prepared = Generate.model_validate(step.settings["stage"]), plan.store.manifest(step.inputs["data"])
    counts = [count_rows(source, stage.rows) or published_rows(source) for source in stage.data]
    prompts = prepared.result["train"] if prepared else sum(counts) * all(counts)
    if not (prompts and (dims := generating_dims(step, plan.dims, plan.store))):
        return None
    replies = round(prompts * stage.group_size * stage.max_new_tokens * REPLY_SHARE)
    prefill = dims.flops(TokenCounts(prompts * PROMPT_TOKENS, 0, 0)) / 3
    decoding = dims.flops(TokenCounts(replies, replies, replies * stage.max_new_tokens * REPLY_SHARE / 2)) / 3
    at_peak = prefill / TRAINING_MFU + decoding / DECODING_MFU[step.settings["engine"]]
    return _Work(prompts * PROMPT_TOKENS, replies, at_peak)


def _on_one_device(works: list[_Work], site: Site) -> float:
    gpu = bool(site.cluster.node.gpus) if site.cluster else any(map(Path.exists, DRIVERS))
    return sum(work.flops_at_peak for work in works) / (device_tflops(site, gpu) * 1e12)


def device_seconds(plan: Plan, steps: list[Step], site: Site) -> dict[str, float]:
    """Return how long each step's inference would take on one device, by its id, where that is known."""
    tiny = isinstance(plan.recipe.model, TinyBase)
    found = {step.id: 0.0 for step in steps if tiny or (step.kind == "gate" and "items" not in step.inputs)}
    for step, works in (each for group in _groups(plan, steps).values() for each in group):
        found[step.id] = found.get(step.id, 0) + _on_one_device(works, site)
    return found


def estimate_evaluation(plan: Plan, to_run: list[Step], site: Site, jobs: Sequence[Job] = ()) -> list[EvalEstimate]:
    """Return an estimate for each group. A step that is in none of `jobs` has the devices that it asks for."""
    placed = gpus_by_step(jobs)
    return [_estimate(name, group, site, placed) for name, group in _groups(plan, to_run).items()]


def _estimate(name: str, models: list[tuple[Step, list[_Work]]], site: Site, placed: dict[str, int]) -> EvalEstimate:
    slurm, billed, by_step = site.cluster, 0.0, defaultdict[str, float](float)
    for step, works in models:
        gpus = placed.get(step.id, place_step(step, slurm).gpus) if slurm else 0
        devices = max(1, gpus - step.needs.judge_devices) if gpus else step.settings["resources"].get("devices", 1)
        by_step[step.id] += (hours := _on_one_device(works, site) / devices / 3600)
        billed += hours * gpus * slurm.node.gpu_billing if slurm else 0
    prompts, replies, _ = (sum(each) for each in zip(*(work for _, own in models for work in own), strict=True))
    totals = round(prompts), round(replies), sum(by_step.values()), billed or None
    return EvalEstimate(name, len(models), *totals, dict(by_step))
