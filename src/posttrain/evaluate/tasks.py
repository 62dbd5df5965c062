"""Our own tasks, as lm-eval tasks."""

import math
import re
from functools import cached_property
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask

from posttrain.chat.think import Reply
from posttrain.data.plain import NEXT_QUESTION, plain_prompt
from posttrain.errors import InputError
from posttrain.evaluate.engine import Answer
from posttrain.evaluate.items import Item
from posttrain.recipe.evaluation import NeedleTask, PreferenceTask, Task
from posttrain.rewards.base import Group
from posttrain.rewards.scorer import Scorer

METRIC = "acc"


def grade(task: Task, item: Item, answer: Answer) -> float:
    if isinstance(task, NeedleTask):
        return float(item["answer"] in re.findall(r"\d+", re.sub(r"(?<=\d),(?=\d{3})", "", answer)))
    return float(answer.stopped)


class OwnTask(ConfigurableTask):
    """Its documents hold only positions in `items`, which Arrow would otherwise rewrite."""

    def __init__(self, name: str, task: Task, items: list[Item], chat: bool, scorer: Scorer | None) -> None:
        self.items, self.settings, self.scorer = items, task, scorer
        config = {
            "task": name,
            "test_split": "test",
            "num_fewshot": 0,
            "doc_to_text": "",
            "metric_list": [{"metric": METRIC, "aggregation": "mean", "higher_is_better": True}],
        }
        if isinstance(task, PreferenceTask):
            config |= {
                "output_type": "multiple_choice",
                "doc_to_choice": lambda doc: items[doc["index"]]["choices"],
                "doc_to_target": 0,
                # lm-eval would give a tie to the first choice.
                "process_results": lambda doc, results: {METRIC: float(results[0][0] > results[1][0])},
            }
        else:
            config |= {
                "output_type": "generate_until",
                "doc_to_target": lambda doc: str(items[doc["index"]].get("answer", "")),
                "generation_kwargs": {"until": [] if chat else [NEXT_QUESTION], "max_gen_toks": task.max_new_tokens},
                "process_results": lambda doc, results: {METRIC: self._grades[doc["index"]]},
            }
        super().__init__(config=config)

    @cached_property
    def _grades(self) -> dict[int, float]:
        """All at once, so that a judge's workers are used."""
        answers = {request.doc["index"]: request.resps[0] for request in self.instances}
        if self.scorer is None:
            return {index: grade(self.settings, self.items[index], answer) for index, answer in answers.items()}
        groups = [Group(self.items[i], [Reply(each.reply, str(each), each.stopped)]) for i, each in answers.items()]
        totals = [verdicts[0].total for verdicts in self.scorer.score(groups)]
        if any(total is not None and not 0 <= total <= 1 for total in totals):
            raise InputError("A reward gave a score outside 0 to 1, which a gate cannot compare.")
        return {index: math.nan if total is None else total for index, total in zip(answers, totals, strict=True)}

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_dict({"index": range(len(self.items))})}

    def fewshot_context(self, doc: dict[str, int], *_: Any, chat_template: Any = None, **__: Any) -> str:
        item = self.items[doc["index"]]
        if chat_template:
            return chat_template(item["prompt"])
        return plain_prompt(item.get("examples", []) + item["prompt"])
