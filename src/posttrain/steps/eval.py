"""These steps fetch and build the items of evaluation tasks, and score models on them."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from posttrain.chat.render import OTHER_TEMPLATE, Renderer
from posttrain.data.decontamination import QUESTIONS
from posttrain.data.prefixes import PrefixIndex
from posttrain.evaluate.engine import EvalEngine, Item, Prompter
from posttrain.evaluate.evaluator import ITEMS, Evaluator, Score, TaskContext
from posttrain.evaluate.gate import EVAL, EvalScores
from posttrain.evaluate.harness import download_loader, load_tasks, questions
from posttrain.evaluate.tasks import EVALUATORS
from posttrain.recipe.schema import BASE
from posttrain.recipe.tasks import Task, read_task, task_of, thinking_modes
from posttrain.rewards.scorer import Scorer
from posttrain.sizing.dims import context_length
from posttrain.steps.models import open_inference, scorer_with_judges
from posttrain.steps.scoring import open_scorer, open_toolbox
from posttrain.store.spec import FORMAT
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import read_json, write_json
from posttrain.worker.context import Context, Result

REPLIES = "replies.json"


def fetch_task(context: Context) -> Result:
    """Download the data sets of one of lm-eval's tasks."""
    tasks = load_tasks(context.settings["task"], download_loader(context.out, context.work.scratch))
    write_json(context.out / QUESTIONS, [question for task in tasks.values() for question in questions(task)])
    return {"tasks": list(tasks)}


def prepare_items(context: Context) -> Result:
    """Build the items of every task, and check them before any model is trained."""
    scores, examples = dict[str, Any](), dict[str, int]()
    for evaluator, settings, score, items in built_items(context):
        evaluator.check_items(score, items)
        context.progress(len(scores), None, score)
        scores[score] = {"task": settings, "items": items}
        examples |= {evaluator.name: evaluator.examples} if evaluator.examples else {}
    write_json(context.out / ITEMS, scores)
    return {"scores": list(scores)} | ({"worked_examples": examples} if examples else {})


def built_items(context: Context) -> Iterator[tuple[Evaluator[Any], dict[str, Any], str, list[Item]]]:
    """Yield the evaluator, task settings, name and items of each score."""
    prompter = Prompter(Renderer(context.model), context_length(context.model))
    for name, settings in context.settings["tasks"].items():
        asked = read_task(settings).thinking
        if asked and not prompter.renderer.can_think:
            raise InputError(
                f"The task {name} asks for thinking, and the model's chat template has no such mode. {OTHER_TEMPLATE}"
            )
        for ending, thinking in thinking_modes(asked).items():
            task = read_task(own := settings | {"thinking": thinking})
            task.check_context(name, prompter.context)
            scorer = open_scorer(context, task.graders, name) if task.graders else None
            prefixes = PrefixIndex(context.loading.prefixes, context.model)
            evaluator = _open_evaluator(context, name, task, prompter, scorer, prefixes)
            yield from ((evaluator, own, score + ending, items) for score, items in evaluator.build_items())


def _open_evaluator(
    context: Context,
    name: str,
    task: Task,
    prompter: Prompter,
    scorer: Scorer | None,
    prefixes: PrefixIndex | None = None,
) -> Evaluator[Any]:
    tools = task.offered_tools
    toolbox = open_toolbox(context, tools, task.graders, prompter.renderer, name) if tools else None
    given = TaskContext(name, prompter, context.inputs, context.warn, scorer, toolbox, prefixes)
    return EVALUATORS[task.kind](task, given)


def store_replies(context: Context) -> Result:
    """Store one model's replies to a task's prompts, for other models to be compared with."""
    prepared, replies = read_json(context.inputs["items"] / ITEMS), {}
    with open_inference(context) as (inference, how):
        engine = EvalEngine(inference, Renderer(context.model), context_length(context.model))
        engine.heartbeat = lambda: context.progress(0, None, "replying")
        for name in (name for name in prepared if task_of(name) == context.settings["task"]):
            task = prepared[name]["task"]
            engine.thinking, options = bool(task["thinking"]), {"max_gen_toks": task["max_new_tokens"]}
            prompts = [engine.prompt_for(item, chat=True) for item in prepared[name]["items"]]
            answers = engine.generate_until([SimpleNamespace(args=(each, options), task_name=name) for each in prompts])
            replies[name] = list(map(str, answers))
            if cut := sum(answer.truncated for answer in answers):
                context.warn(f"{cut} of the opponent's {len(answers)} replies to {name} were cut at max_new_tokens.")
    write_json(context.out / REPLIES, replies)
    return how


def evaluate_model(context: Context) -> Result:
    prepared = read_json(context.inputs["items"] / ITEMS)
    scores, how = score_model(context, prepared, dict.fromkeys(prepared, context.settings["prompts"]))
    write_json(context.out / EVAL, {"format": FORMAT, "scores": scores})
    return how | {"scores": {name: score | {"items": len(score["items"])} for name, score in scores.items()}}


def score_model(context: Context, prepared: dict[str, Any], styles: dict[str, list[str]]) -> tuple[EvalScores, Result]:
    """Return the model's scores on the prepared items, each in the best of its prompt styles, and how the model ran."""
    settings, scores, how = context.settings, dict[str, Score](), dict[str, Any]()
    one_device = settings["resources"].get("tensor_parallel", 1) == 1
    own = {name for name, entry in prepared.items() if one_device and read_task(entry["task"]).own_engine}
    engines = {name: "transformers" if name in own else settings["engine"] for name in prepared}
    for name_of_engine in sorted(set(engines.values())):
        # Loading with `to_train` finds a base that could not be trained before any stage starts.
        with open_inference(context, to_train=settings["to_train"] and not how, engine=name_of_engine) as (
            inference,
            how,
        ):
            engine = EvalEngine(inference, Renderer(context.model), context_length(context.model))
            for name in (name for name in prepared if engines[name] == name_of_engine):
                engine.heartbeat = partial(context.progress, len(scores), len(prepared), name)
                scores[name] = _checked_score(context, engine, name, prepared[name], styles[name])
    return {name: scores[name] for name in prepared}, how


def _checked_score(context: Context, engine: EvalEngine, name: str, entry: dict[str, Any], styles: list[str]) -> Score:
    model, reward = context.settings["name"], context.settings["rewards"].get(task_of(name))
    latest = {"reward": reward, "tools": context.settings.get("tools", {}).get(task_of(name))}
    task = read_task(entry["task"] | {key: value for key, value in latest.items() if value})
    # A finished task survives an interruption.
    second = context.settings.get("second_look")
    kept = context.work.scratch / (f"{model}.{name}.json" if second else f"{name}.json")
    if not kept.exists():
        write_json(kept, _best_score(context, engine, name, task, entry["items"], styles))
    score: Score = read_json(kept)
    if missing := _count_unscored(score):
        lost = next((item["lost"] for item in score["items"] if "lost" in item), None)
        why = score.get("no_verdict") or lost or "no reason is known"
        # A judge may answer when asked again, so that is no result to keep.
        if (model == BASE and not second) or any(grader.kind == "judge" for grader in task.graders):
            shown = kept.replace(kept.with_suffix(".unscored.json"))
            raise StepError(
                f"{missing} replies to {name} got no verdict, so the gates would fail: {why}. They are in {shown}. "
                "Raise the reward's timeout or limits, or leave those items out."
            )
        context.warn(f"{missing} items of {name} got no verdict: {why}.")
    elif model != BASE and (warning := task.score_warning(name, score)):
        context.warn(warning)
    return score


def _best_score(
    context: Context, engine: EvalEngine, score: str, task: Task, items: list[Any], styles: list[str]
) -> Score:
    """Score each prompt style, and keep the highest of the scores that have a verdict on every item."""
    name, tried = task_of(score), []
    engine.episode_runner = None
    if task.opponent:
        theirs = read_json(context.inputs[f"opponent/{name}"] / REPLIES)[score]
        items = [item | {"opponent": reply} for item, reply in zip(items, theirs, strict=True)]
    with scorer_with_judges(context, task.graders, name) if task.graders else nullcontext() as scorer:
        evaluator = _open_evaluator(context, name, task, engine, scorer)
        if scorer:
            scorer.connect(engine.heartbeat)
        for result in evaluator.evaluate(engine, items, styles):
            print(f"{score}, {result['prompt']} prompt: {result['mean']}", flush=True)
            tried.append(result)
        best = max(tried, key=lambda result: (not _count_unscored(result), result["mean"] or 0))
        return best | ({"no_verdict": scorer.reasons()} if scorer and _count_unscored(best) else {})


def _count_unscored(score: Score) -> int:
    return sum(item["score"] is None for item in score["items"])
