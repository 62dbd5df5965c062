"""An `Evaluator` builds and grades the items of one task, and runs them through lm-eval's loop."""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate

from posttrain.chat.parsing import Reply
from posttrain.data.drops import DropStats
from posttrain.data.messages import NEXT_QUESTION
from posttrain.data.normalise import Row
from posttrain.data.prefixes import PrefixIndex
from posttrain.data.raw import RawRow
from posttrain.data.read import read_source
from posttrain.data.row_filter import MISSING, Columns, RowFilter, cell, matches_where
from posttrain.evaluate.engine import Answer, EvalEngine, Item, Prompter
from posttrain.evaluate.harness import seed_libraries
from posttrain.recipe.source import Source
from posttrain.recipe.tasks import Task
from posttrain.rewards.scorer import Scorer
from posttrain.tools.toolbox import Toolbox
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.files import hash_json

METRIC = "acc"
ITEMS = "items.json"
MAX_DROPPED = 0.1

TaskT = TypeVar("TaskT", bound=Task)
Score = dict[str, Any]
"""A score has `prompt` (chat or plain), `mean`, and `items`, each with an `id`, a `score` and any `reply`.

Where replies are generated, `truncated` is the share that reached their limit. Long-context tests have `parts`.
Items with the same `document` are not independent, so statistics treat them as a cluster. A `narrow` score's
items lie within a few points of each other by their nature, so its interval need not allow for one at 0 or 1.
"""


def question_id(item: Item) -> str:
    """Return a value that two items share if they put the same question to the model."""
    return hash_json([item.get(key) for key in ("prompt", "tools", "vectors")] if "prompt" in item else item)


def selected_rows(source: Source, folder: Path) -> Iterator[RawRow]:
    wanted = (row for row in read_source(source, folder) if row.fault or matches_where(source.where, row.value))
    return islice(wanted, source.limit)


@dataclass(frozen=True)
class TaskContext:
    """A step gives this to the evaluator of one task."""

    name: str
    prompter: Prompter
    inputs: Mapping[str, Path] = field(default_factory=dict)
    """These are the folders of the step's inputs, such as `data/NAME/0` for the task's first source."""
    warn: Callable[[str], None] = print
    scorer: Scorer | None = None
    toolbox: Toolbox | None = None
    prefixes: PrefixIndex | None = None

    def raw_rows(self, task: Task, field: str = "data") -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the place and the columns of each row in a field's sources, for a task with a format of its own."""
        for index, source in enumerate(task.sources[field]):
            for row in selected_rows(source, self.inputs[f"{field}/{self.name}/{index}"]):
                if not isinstance(row.value, dict):
                    raise InputError(f"{row.place} is {row.fault or 'not a JSON object'}.")
                mapped = {field: cell(row.value, column) for field, column in source.columns.items() if column}
                yield row.place, row.value | {field: value for field, value in mapped.items() if value is not MISSING}

    def read_items(self, task: Task, to_item: Callable[[Row, Columns], Item], heed_labels: bool = True) -> list[Item]:
        """Read the task's `data` as training data is read. `to_item` drops a row by raising `RowError`."""

        def checked(source: Source, row: Row, columns: Columns) -> Item:
            if self.toolbox:
                row = self.toolbox.offer(row, columns)
            elif row.get("tools"):
                raise RowError("it declares tools, and the task has none to run")
            self.prompter.renderer.prompt_text(row["prompt"])
            item, vectors = to_item(row, columns), self.prefixes.of(columns, source) if self.prefixes else None
            return item | {"vectors": vectors} if vectors else item

        items: list[Item] = []
        for index, source in enumerate(task.data or []):
            rows = RowFilter(source, task.row_kind or "prompts", partial(checked, source), heed_labels=heed_labels)
            items += rows.kept(read_source(source, self.inputs[f"data/{self.name}/{index}"]))
            self.report_drops(rows.stats)
        return items

    def report_drops(self, drops: DropStats) -> None:
        """Report the rows that were dropped, and refuse the data if there are too many."""
        drops.check(MAX_DROPPED)
        for line in drops.left_out_lines() + drops.ignored_lines():
            print(line)
        for line in drops.dropped_lines():
            self.warn(line)


class Evaluator(Generic[TaskT]):
    """This builds and grades the items of one task. A kind of task implements `build_items` and `grade`."""

    def __init__(self, task: TaskT, context: TaskContext) -> None:
        self.task, self.context, self.name, self.prompter = task, context, context.name, context.prompter
        self.prompter.thinking = bool(task.thinking)
        self.examples = 0
        """`build_items` holds this many rows back as worked examples."""

    def build_items(self) -> Iterator[tuple[str, list[Item]]]:
        """Yield the name and the items of each score. The name is `self.name`, or `self.name` and `@SUFFIX`.

        Items are stored as JSON, and must be the same each time that they are built.
        """
        raise NotImplementedError

    def grade(self, item: Item, reply: Reply) -> float:
        """Return a reply's score from 0 to 1, or NaN if there is no verdict."""
        raise NotImplementedError

    def grade_all(self, items: list[Item], replies: list[Reply]) -> list[float]:
        """Grade every reply. A kind overrides this in place of `grade` if it is faster on a batch, as a judge is."""
        return [float(self.grade(item, reply)) for item, reply in zip(items, replies, strict=True)]

    @property
    def chat_only(self) -> bool:
        """Return whether even a base model is prompted only through the chat template."""
        return False

    def check_items(self, score: str, items: list[Item]) -> None:
        """Refuse items that no model could be scored on, before any model is trained."""
        if not items:
            raise InputError(f"{score} has no items.")
        self.prompter.check_length(score, max(map(self._tokens_needed, items)))

    def fresh_items(self, items: list[Item], asked: set[str]) -> list[Item] | None:
        """Return the items whose questions are not yet in `asked`, and add them to it. None means that none is left."""
        fresh = {id: item for item in items if (id := question_id(item)) not in asked}
        asked.update(fresh)
        return list(fresh.values()) or None

    def _tokens_needed(self, item: Item) -> int:
        replies = [len(self.prompter.renderer.plain(f" {choice}")) for choice in item.get("choices", [])]
        return self.prompter.prompt_length(item) + max(replies, default=self.task.max_new_tokens)

    def evaluate(self, engine: EvalEngine, items: list[Item], styles: list[str]) -> Iterator[Score]:
        """Yield the model's score for each of the prompt styles, `plain` and `chat`, that suits the task."""
        for chat in [True] if self.chat_only else [style == "chat" for style in styles]:
            task = _ItemsTask(self.task, items, engine, chat, self.grade_all)
            samples = run_lm_eval(engine, {self.task.kind: task}, chat, None)[self.task.kind]
            yield summarise([item_result(items[each["doc_id"]], each, METRIC) for each in samples], chat)


def check_range(scores: list[float], grader: str) -> list[float]:
    if any(score < 0 or score > 1 for score in scores):
        raise InputError(f"{grader} gave a score outside 0 to 1, which a gate cannot compare.")
    return scores


def run_lm_eval(engine: EvalEngine, tasks: dict[str, Any], chat: bool, limit: int | None) -> dict[str, list[Any]]:
    """Run lm-eval's loop, and return its record of every item of each task."""
    seed_libraries()
    # IFEval draws a letter for two of its items. lm-eval's command does so with the state that loading has left.
    random.setstate(getattr(next(iter(tasks.values())), "random_state", random.getstate()))
    results = evaluate(
        engine, {"tasks": tasks}, limit=limit, bootstrap_iters=0, apply_chat_template=chat, fewshot_as_multiturn=chat
    )
    return dict(results["samples"])


def item_result(identity: Any, sample: dict[str, Any], metric: str) -> dict[str, Any]:
    """Turn lm-eval's record of one item into ours. Gates pair items by the `id`, which hashes `identity`."""
    score, response = float(sample[metric]), sample["resps"][0][0]
    is_known = math.isfinite(score) and not (isinstance(response, Answer) and response.lost)
    entry = {"id": hash_json([sample["doc_id"], identity])[:16], "score": score if is_known else None}
    return entry | response.entry if isinstance(response, Answer) else entry


def summarise(entries: list[dict[str, Any]], chat: bool) -> Score:
    known = [entry["score"] for entry in entries if entry["score"] is not None]
    cut = [entry["truncated"] for entry in entries if "truncated" in entry]
    score = {"prompt": "chat" if chat else "plain", "mean": statistics.fmean(known) if known else None}
    return score | ({"truncated": statistics.fmean(cut)} if cut else {}) | {"items": entries}


class _ItemsTask(ConfigurableTask):
    """This presents our items as an lm-eval task. Its documents are only indices, as Arrow would rewrite items."""

    def __init__(
        self, task: Task, items: list[Item], prompter: Prompter, chat: bool, grade: Callable[..., list[float]]
    ) -> None:
        self.items, self.prompter, self.chat, self.grade = items, prompter, chat, grade
        config = {
            "task": task.kind,
            "test_split": "test",
            "num_fewshot": 0,
            "doc_to_text": "",
            "metric_list": [{"metric": METRIC, "aggregation": "mean", "higher_is_better": True}],
        }
        if task.generates:
            config |= {
                "output_type": "generate_until",
                "doc_to_target": lambda doc: str(items[doc["index"]].get("answer", "")),
                "generation_kwargs": {"until": [] if chat else [NEXT_QUESTION], "max_gen_toks": task.max_new_tokens},
                "process_results": lambda doc, results: {METRIC: self._grades[doc["index"]]},
            }
        else:
            config |= {
                "output_type": "multiple_choice",
                "doc_to_choice": lambda doc: items[doc["index"]]["choices"],
                "doc_to_target": 0,
                # lm-eval would give a tie to the first choice.
                "process_results": lambda doc, results: {METRIC: float(results[0][0] > results[1][0])},
            }
        super().__init__(config=config)

    @cached_property
    def _grades(self) -> list[float]:
        replies = {request.doc["index"]: request.resps[0].reply for request in self.instances}
        scores = self.grade(self.items, [replies[index] for index in range(len(self.items))])
        return check_range(scores, f"The kind of task '{self.config.task}'")

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_dict({"index": range(len(self.items))})}

    def fewshot_context(self, doc: dict[str, int], *_: Any, **__: Any) -> str:
        return self.prompter.prompt_for(self.items[doc["index"]], self.chat)
