"""One model's score on every item of every task."""

from typing import Any

from posttrain.chat.render import Renderer
from posttrain.errors import StepError
from posttrain.evaluate import driver
from posttrain.evaluate.engine import Engine
from posttrain.evaluate.gate import EVAL
from posttrain.files import read_json, write_json
from posttrain.model.folder import context_length
from posttrain.model.forward import check_forward
from posttrain.recipe.evaluation import TASK_KINDS, AnswersTask, StockTask, Task
from posttrain.recipe.schema import BASE
from posttrain.rewards.scorer import Scorer
from posttrain.steps.context import Context, Result
from posttrain.steps.judges import scoring
from posttrain.steps.models import open_model
from posttrain.steps.prepare_eval import ITEMS, stock_tasks
from posttrain.store.spec import FORMAT


def run(context: Context) -> Result:
    kept_at = context.settings.get("checkpoint")
    folder = context.inputs["model"] / "checkpoints" / f"checkpoint-{kept_at}" if kept_at else context.model
    model, kernels = open_model(context, folder)
    check_forward(model)
    engine = Engine(model, Renderer(folder), context_length(folder), context.settings["batch_tokens"])
    prepared = read_json(context.inputs["items"] / ITEMS)
    scores, is_base = {}, context.settings["name"] == BASE
    for done, (name, entry) in enumerate(prepared.items()):
        engine.progress = lambda count, total, done=done, name=name: context.progress(  # type: ignore[misc]
            done, len(prepared), f"{name} {count}/{total}"
        )
        # A finished task survives an interruption.
        kept = context.work.scratch / f"{name}.json"
        if not kept.exists():
            write_json(kept, _best(context, engine, name, entry))
        scores[name] = read_json(kept)
        if missing := _missing(scores[name]):
            why = scores[name].get("no_verdict", "no reason is known")
            # A judge may answer when asked again, so that is no result to keep.
            if is_base or entry["task"].get("reward", {}).get("kind") == "judge":
                shown = kept.replace(kept.with_suffix(".unscored.json"))
                raise StepError(
                    f"{missing} replies to {name} got no verdict, so the gates would fail: {why}. They are in {shown}. "
                    "Raise the reward's timeout or limits, or leave those items out."
                )
            context.warn(f"{missing} items of {name} got no verdict: {why}.")
        elif entry["task"]["kind"] == "stop" and not is_base and scores[name]["mean"] < 0.5:
            context.warn(f"Only {scores[name]['mean']:.0%} of the replies in {name} ended by themselves.")
    write_json(context.out / EVAL, {"format": FORMAT, "scores": scores})
    return {
        "kernels": kernels,
        "scores": {name: score | {"items": len(score["items"])} for name, score in scores.items()},
    }


def _best(context: Context, engine: Engine, name: str, entry: dict[str, Any]) -> driver.Score:
    reward = context.settings["rewards"].get(name.partition("@")[0])
    task = TASK_KINDS[entry["task"]["kind"]].model_validate(entry["task"] | ({"reward": reward} if reward else {}))
    if not isinstance(task, AnswersTask):
        return _best_prompt(context, engine, name, entry, task, None)
    with scoring(context, [task.reward], name) as scorer:
        scorer.connect(lambda: engine.progress(0, len(entry["items"])))
        return _best_prompt(context, engine, name, entry, task, scorer)


def _best_prompt(
    context: Context, engine: Engine, name: str, entry: dict[str, Any], task: Task, scorer: Scorer | None
) -> driver.Score:
    tasks = stock_tasks(context, name, task, entry["items"]) if isinstance(task, StockTask) else {}
    tried = []
    for chat in driver.ways_to_prompt(task, tasks, context.settings["prompts"]):
        if isinstance(task, StockTask):
            tried.append(driver.score_stock(engine, task, tasks, chat))
        else:
            tried.append(driver.score_own(engine, task, entry["items"], chat, scorer))
        print(f"{name}, {tried[-1]['prompt']} prompt: {tried[-1]['mean']}", flush=True)
    best = max(tried, key=lambda score: (not _missing(score), score["mean"] or 0))
    return best | ({"no_verdict": scorer.reasons()} if scorer and _missing(best) else {})


def _missing(score: driver.Score) -> int:
    return sum(item["score"] is None for item in score["items"])
