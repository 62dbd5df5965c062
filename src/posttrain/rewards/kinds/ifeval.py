"""The `ifeval` reward is 1 if the reply attempts the task and meets all of the row's constraints."""

from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row, last_question
from posttrain.recipe.rewards import Reward
from posttrain.rewards import sandbox
from posttrain.rewards.base import Grader, NoVerdictError
from posttrain.rewards.content import attempts_task, has_content
from posttrain.utils.errors import RowError

# A reply must hold the text of these arguments, so that text does not count as its own.
DICTATED = ("end_phrase", "prompt_to_repeat", "original_prompt", "postscript_marker")
# These dictate the whole reply, so it needs no words of its own.
FIXED_REPLIES = {"detectable_format:constrained_response", "validate_choice"}
FIXED_REPLIES |= {"copy:copy", "copy:copying_simple", "copy:copying_multiple", "new:copy_span_idx"}


def _attempts(reply: str, row: Row) -> bool:
    """Check for a real attempt. IFEval's rules ask for no content, so "." would meet most of them."""
    prompt, arguments = last_question(row), row.get("kwargs") or [row.get("constraint", {})]
    if FIXED_REPLIES.intersection(row.get("instruction_id_list") or [arguments[0]["func_name"]]):
        return has_content(reply.replace(prompt.strip(), ""))
    return attempts_task(reply, prompt, [str(each[key]) for each in arguments for key in DICTATED if key in each])


class Ifeval(Reward):
    partial: bool = False
    """If true, a reply earns the share of the constraints that it meets. Otherwise it must meet them all."""


class Implementation(Grader[Ifeval]):
    schema = Ifeval
    audit = "drop"

    def is_intended_for(self, row: Row) -> bool:
        return bool(row.get("instruction_id_list")) or "constraint" in row

    def check(self, row: Row) -> None:
        if not self.is_intended_for(row):
            raise RowError("no `instruction_id_list` and `kwargs` to score against")
        try:
            fault = self._call("load_validator", row)
        except NoVerdictError as error:
            fault = f"a constraint cannot be checked: {error}"
        if fault:
            raise RowError(fault)

    def score(self, reply: Reply, row: Row) -> float:
        met = _attempts(reply.answer, row) and self._call("load_checker", row, reply.answer)
        return float(met if self.settings.partial else met == 1)

    def _call(self, factory: str, row: Row, *more: str) -> Any:
        asked = {key: row[key] for key in ("instruction_id_list", "kwargs", "constraint") if key in row}
        arguments = (asked, last_question(row), *more)
        return sandbox.call(f"posttrain.rewards.ifeval_constraints:{factory}", (), arguments, self.settings.timeout)
