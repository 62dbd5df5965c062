"""Running tasks through lm-eval, and keeping the score of every item."""

import math
import statistics
from typing import Any

from lm_eval.evaluator import evaluate

from posttrain.evaluate import stock
from posttrain.evaluate.engine import Answer, Engine
from posttrain.evaluate.items import Item
from posttrain.evaluate.tasks import METRIC, OwnTask
from posttrain.files import hash_json
from posttrain.recipe.evaluation import StockTask, StopTask, Task
from posttrain.rewards.scorer import Scorer

Score = dict[str, Any]
"""`prompt` (chat or plain), `mean`, and `items`, each with an `id`, a `score` and any `reply`."""


def _samples(engine: Engine, tasks: dict[str, Any], chat: bool, limit: int | None) -> dict[str, list[dict[str, Any]]]:
    stock.seed_libraries()
    results = evaluate(
        engine, {"tasks": tasks}, limit=limit, bootstrap_iters=0, apply_chat_template=chat, fewshot_as_multiturn=chat
    )
    return dict(results["samples"])


def _entry(identity: Any, sample: dict[str, Any], metric: str) -> dict[str, Any]:
    score, response = float(sample[metric]), sample["resps"][0][0]
    entry = {"id": hash_json([sample["doc_id"], identity])[:16], "score": score if math.isfinite(score) else None}
    return entry | ({"reply": response.reply, "stopped": response.stopped} if isinstance(response, Answer) else {})


def _score(entries: list[dict[str, Any]], chat: bool) -> Score:
    known = [entry["score"] for entry in entries if entry["score"] is not None]
    return {"prompt": "chat" if chat else "plain", "mean": statistics.fmean(known) if known else None, "items": entries}


def score_own(engine: Engine, task: Task, items: list[Item], chat: bool, scorer: Scorer | None = None) -> Score:
    engine.thinking = task.thinking
    samples = _samples(engine, {"own": OwnTask("own", task, items, chat, scorer)}, chat, None)["own"]
    return _score([_entry(items[sample["doc_id"]], sample, METRIC) for sample in samples], chat)


def score_stock(engine: Engine, settings: StockTask, tasks: dict[str, Any], chat: bool) -> Score:
    """A group's items are pooled."""
    engine.thinking = settings.thinking
    for task in tasks.values():
        stock.configure(task, settings)
    entries = []
    for name, samples in _samples(engine, tasks, chat, settings.limit).items():
        metric, chain = stock.choose_metric(tasks[name], settings.metric)
        entries += [_entry([name, s["doc_hash"]], s, metric) for s in samples if s["filter"] == chain]
    return _score(entries, chat)


def ways_to_prompt(task: Task, stock_tasks: dict[str, Any], wanted: list[str]) -> list[bool]:
    """Whether to use the chat template, for each way in which this task is tried."""
    if isinstance(task, StopTask):
        return [True]
    # Ranking given choices needs no chat. One prompt for every model keeps their scores comparable.
    if stock_tasks and all(each.OUTPUT_TYPE != "generate_until" for each in stock_tasks.values()):
        return [False]
    return [way == "chat" for way in wanted]
