"""The items of every evaluation task, checked before any model is trained."""

from functools import partial
from itertools import islice
from typing import Any

from posttrain.chat.render import Renderer
from posttrain.data.read import read_source
from posttrain.data.sift import Sieve
from posttrain.data.where import MISSING, cell, keeps
from posttrain.errors import InputError
from posttrain.evaluate import items, stock
from posttrain.evaluate.items import Item
from posttrain.evaluate.prompts import Prompter
from posttrain.files import write_json
from posttrain.model.folder import context_length
from posttrain.recipe.evaluation import TASK_KINDS, AnswersTask, NeedleTask, PreferenceTask, StockTask, StopTask, Task
from posttrain.steps.context import Context, Result
from posttrain.steps.scoring import open_scorer

ITEMS = "items.json"
MAX_DROPPED = 0.1


def run(context: Context) -> Result:
    renderer, positions = Renderer(context.model), context_length(context.model)
    scores = {}
    for name, settings in context.settings["tasks"].items():
        task = TASK_KINDS[settings["kind"]].model_validate(settings)
        if isinstance(task, StockTask):
            scores[name] = {"task": settings, "items": _stock_rows(context, name, task, Prompter(renderer, positions))}
            continue
        for score, found in _own_items(context, name, task, renderer, positions).items():
            longest = max(_tokens_needed(item, task, renderer) for item in found)
            if positions and longest > positions:
                raise InputError(f"An item of {score} needs {longest} tokens, and the model's context is {positions}.")
            scores[score] = {"task": settings, "items": found}
    write_json(context.out / ITEMS, scores)
    return {"scores": list(scores)}


def stock_tasks(context: Context, name: str, task: StockTask, rows: list[Any]) -> dict[str, Any]:
    loader = stock.standing_in(rows) if task.data else stock.stored(context.inputs[f"task/{name}"])
    return stock.load_tasks(task.task, loader)


def _stock_rows(context: Context, name: str, task: StockTask, prompter: Prompter) -> list[Any]:
    """The rows that stand in for the task's data set, if any, once the task is known to load and fit."""
    values = []
    for index, source in enumerate(task.data or []):
        rows = read_source(source, context.inputs[f"data/{name}/{index}"])
        for row in islice((row for row in rows if row.fault or keeps(source.where, row.value)), source.limit):
            if not isinstance(row.value, dict):
                raise InputError(f"{row.place} is {row.fault or 'not a JSON object'}.")
            mapped = {field: cell(row.value, column) for field, column in source.columns.items() if column}
            values.append(row.value | {field: value for field, value in mapped.items() if value is not MISSING})
    try:
        tasks = stock_tasks(context, name, task, values)
    except InputError:
        raise
    except Exception as error:
        if not task.data:
            raise
        raise InputError(f"The data of {name} lacks what lm-eval's '{task.task}' reads: {error}") from None
    for each in tasks.values():
        stock.choose_metric(each, task.metric)
        stock.configure(each, task)
        chat = each.OUTPUT_TYPE == "generate_until"
        template = prompter.apply_chat_template if chat else None
        each.build_all_requests(
            limit=task.limit, apply_chat_template=chat, fewshot_as_multiturn=chat, chat_template=template
        )
        prompter.check_fit(each.instances)
    return values


def _own_items(
    context: Context, name: str, task: Task, renderer: Renderer, positions: int | None
) -> dict[str, list[Item]]:
    if isinstance(task, NeedleTask):
        lengths = task.lengths or [min(items.DEFAULT_NEEDLE_LENGTH, positions or items.DEFAULT_NEEDLE_LENGTH)]
        return {f"{name}@{length}": items.needle_items(task, length, renderer) for length in lengths}
    if isinstance(task, StopTask) and not task.data:
        built_in = items.stop_items(task)
        if len(built_in) < task.limit:
            context.warn(f"{name} has only {len(built_in)} built-in questions. Give it `data` for more.")
        return {name: built_in}
    scorer = open_scorer(context, [task.reward], name) if isinstance(task, AnswersTask) else None
    found: list[Item] = []
    for index, source in enumerate(task.data or []):
        check = partial(items.checked_item, task, renderer, scorer)
        sieve = Sieve(source, "preference" if isinstance(task, PreferenceTask) else "prompts", check)
        found += sieve.kept(read_source(source, context.inputs[f"data/{name}/{index}"]))
        sieve.tally.check(MAX_DROPPED)
        for line in sieve.tally.lines():
            context.warn(line)
    return {name: (items.with_examples(found, task.shots) if isinstance(task, AnswersTask) else found)[: task.limit]}


def _tokens_needed(item: Item, task: Task, renderer: Renderer) -> int:
    replies = [len(renderer.plain(f" {choice}")) for choice in item.get("choices", [])]
    return items.prompt_length(item, renderer) + max(replies, default=task.max_new_tokens)
