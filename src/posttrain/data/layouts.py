"""Find a row's messages, tools and reference answer wherever other tools and services keep them."""

import re
from contextlib import suppress
from typing import Any

from posttrain.data.flags import is_flag
from posttrain.data.values import (
    COLUMN,
    TrackedColumns,
    as_fields,
    as_text,
    as_word,
    from_json,
    is_empty,
    maybe_messages,
    parse_literal,
)
from posttrain.recipe.common import as_list, language_code
from posttrain.recipe.source import PROMPT_COLUMNS
from posttrain.utils.errors import RowError

# An alias is read only where the column itself is missing.
ALIASES = {
    "system": ("systeminstruction", "system_instruction"),
    "chosen": ("preferred_output", "chosen_response", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_response", "rejected_messages"),
}
# In ms-swift's pairs, the row's own reply is the chosen one.
REJECTED_ONLY = ("rejected_response", "rejected_messages")
PAIR_COLUMNS = {"chosen", *ALIASES["chosen"], *REJECTED_ONLY}
# This must match the whole of a table's cell.
_SYSTEM_AS_JSON = re.compile(
    r"""\s*+(?:\[\s*+\{\s*+["'](?:type|text)|\{\s*+["'](?:parts|role))["'].*[}\]]\s*""", re.DOTALL
)
# A column of final answers comes before one that may hold a worked solution.
ANSWER_COLUMNS = (
    *("final_answer", "answer", "ground_truth", "target", "expected_answer", "correct_answer"),
    *("solution", "output", "completion", "response"),
)
_CONSTRAINTS = re.compile(
    r"""\s*+\[?\s*+['"]?\{.*["'](instruction_id|instruction_id_list|func_name)\\?["']""", re.DOTALL
)


def standard_columns(given: TrackedColumns, pairs: bool) -> TrackedColumns:
    """Add the columns that `normalise` reads. `pairs` says whether a chosen and a rejected reply are wanted."""
    found: dict[str, Any] = {}
    for name in ALIASES if pairs else ["system"]:
        if (aliases := given.filled(ALIASES[name])) and not given.filled([name]):
            found[name] = given[aliases[0]]
    if given.filled(["problem_statement"]) and given.filled(["test_patch", "expected_output_json"]):
        # R2E-Gym's own `prompt` is the one from which a model wrote the issue, and shows the fix.
        issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", text := as_text(given["problem_statement"]), re.DOTALL)
        found["prompt"] = (
            f"Resolve this issue in the repository in /testbed.\n\n{(issue[1] if issue else text).strip()}"
        )
    elif not given.filled(PROMPT_COLUMNS):
        found |= _messages(given)
    elif isinstance(question := given.peek("question"), dict) and question.keys() == {"stem", "choices"}:
        found |= {"question": question["stem"], "choices": question["choices"]}  # ARC's first layout
    return _with_flags(given | found if found else given)


def _with_flags(given: TrackedColumns) -> TrackedColumns:
    """Copy each flag of a column such as `loss_mask` into its message, if the column lists one for each."""
    for name in given.filled([name for name in given if is_flag(name)]):
        holders = given.filled(("messages", "conversations"))
        if not holders or not (isinstance(given.peek(name), list) or as_word(given.peek(name)).startswith("[")):
            continue
        flags, turns = from_json(given[name], f"the flags in `{name}`"), from_json(given[holders[0]], "the messages")
        if not isinstance(flags, list) or not isinstance(turns, list) or len(flags) != len(turns):
            raise RowError(f"`{name}` does not hold one flag for each message")
        marked = [{name: said} | as_fields(turn, "a message") for turn, said in zip(turns, flags, strict=True)]
        given = given | {holders[0]: marked}
    return given


def _messages(given: TrackedColumns) -> dict[str, Any]:
    if _is_json(given.peek("contents")):  # Gemini takes a turn without a role for the user's.
        turns = as_list(from_json(given["contents"], "the contents"))
        return {"messages": [{"role": "user"} | as_fields(turn, "a message") for turn in turns]}
    if _is_json(given.peek("conversation")):
        turns = as_list(from_json(given["conversation"], "the messages"))
        return {"messages": [message for turn in turns for message in _split_exchange(turn)]}
    held = given.peek("input")
    if isinstance(held, dict) or (_is_json(held) and given.filled(["preferred_output"])):  # OpenAI's pairs
        request = from_json(given["input"], "the input's messages")
        if isinstance(request, dict) and "messages" in (request := as_fields(request, "the input")):
            others = request.keys() - {"messages", "tools"}
            given.ignored.update((COLUMN, f"input.{name}") for name in others if not is_empty(request[name]))
            return {name: request[name] for name in ("messages", "tools") if name in request}
    return {}


def _is_json(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[{", "{", "[\n")))


def _split_exchange(turn: Any) -> list[Any]:
    """Split the object in which ms-swift writes both a question and its reply."""
    if isinstance(turn, dict) and turn.keys() == {"human", "assistant"}:
        return [{"role": role, "content": turn[role]} for role in ("human", "assistant")]
    return [turn]


def system_message(value: Any) -> Any:
    """Convert Anthropic's system prompt (a list of blocks) or Gemini's (parts, with any role) to a message."""
    if isinstance(value, str) and _SYSTEM_AS_JSON.fullmatch(value):
        with suppress(ValueError):
            value = parse_literal(value)
    if isinstance(value, dict) and "parts" in (named := as_fields(value, "the system prompt")):
        return named | {"role": "system"}
    if not isinstance(value, list | dict) or any(map(_has_role, as_list(value))):
        return value
    blocks = [piece for block in as_list(value) for piece in ("\n\n", block)][1:]
    return {"role": "system", "content": blocks}


def _has_role(item: Any) -> bool:
    if isinstance(item, str):
        return item.startswith("{")
    return isinstance(item, dict) and not as_fields(item, "a message").keys().isdisjoint({"role", "from"})


def tool_schemas(tool: Any) -> list[Any]:
    """Ungroup Gemini's functions, and rename Anthropic's `input_schema` to `parameters`."""
    if not isinstance(tool, dict):
        return [tool]
    for group in ("functionDeclarations", "function_declarations"):
        if group in tool:
            return as_list(tool[group])
    if "input_schema" in tool and "parameters" not in tool:
        return [{"parameters" if key == "input_schema" else key: value for key, value in tool.items()}]
    return [tool]


def stated_language(given: dict[str, Any]) -> str | None:
    name = next((given[key] for key in ("language", "lang", "locale") if isinstance(given.get(key), str)), "")
    return (name and language_code(name[:40])) or None


def reward_fields(given: dict[str, Any], reply: str | None = None) -> dict[str, Any]:
    """Return the fields that rewards read. `reply` ends the row's conversation, and stands in for an answer."""
    language = {"language": code} if (code := stated_language(given)) else {}
    if "reward_model" in given:  # veRL's schema
        own = as_fields(from_json(given["reward_model"], "the reward_model's fields"), "reward_model")
        given = given | ({"answer": own["ground_truth"]} if "ground_truth" in own else {})
    # Beside an `answer`, a true or false `final_answer` is a flag.
    is_flag = as_word(given.get("final_answer")) in ("true", "false") and "answer" in given
    answer = next((given[key] for key in ANSWER_COLUMNS[is_flag:] if given.get(key) not in (None, "", [])), reply)
    if isinstance(answer, str) and answer.startswith(("['", '["')) and answer == given.get("final_answer"):
        answer = from_json(answer, "the final answers")  # A list, as a table holds it.
    while isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, str) and _CONSTRAINTS.match(answer):
        answer = from_json(as_list(from_json(answer, "the constraints"))[0], "the constraints")
    if isinstance(answer, dict) and (constraints := _constraints(as_fields(answer, "the constraints"))):
        return constraints | language
    if isinstance(answer, str) and str(given.get("is_multiple_answer")).lower() == "true":
        answer = re.sub(r"(?<=\d),(?=\d)", ", ", answer)  # In OlympiadBench, 60,120 is then two numbers.
    return _constraints(given) | ({} if answer is None else _answer(answer)) | language


def _constraints(given: dict[str, Any]) -> dict[str, Any]:
    """Read IFEval's lists of constraints, or the one named constraint of AllenAI's RLVR sets."""
    if "func_name" in given:
        return {"constraint": _arguments(given)}
    if (ids := given.get("instruction_id_list", given.get("instruction_id"))) is None:
        return {}
    ids = as_list(from_json(ids, "the instruction ids") if isinstance(ids, str) and "[" in ids else ids)
    options = from_json(given.get("kwargs"), "the kwargs") or [{}] * len(ids)
    return {"instruction_id_list": list(map(as_text, ids)), "kwargs": list(map(_arguments, as_list(options)))}


def _arguments(written: Any) -> dict[str, Any]:
    """Drop the nulls with which Arrow pads arguments, and undo the floats that pandas then makes of counts."""
    given = as_fields(from_json(written, "the kwargs") or {}, "an entry of kwargs")
    return {key: int(item) if isinstance(item, float) and item.is_integer() else item for key, item in given.items()}


def _answer(answer: Any) -> dict[str, Any]:
    answer = maybe_messages(answer)
    if isinstance(answer, dict):  # A message, or the aliases of veRL's search tasks
        answer = next((answer[key] for key in ("content", "value", "target") if key in answer), answer)
    if isinstance(answer, list) and len(answer) > 1:
        return {"answer": [as_text(each).strip() for each in answer]}
    if isinstance(answer, list):
        return _answer(answer[0]) if answer else {}
    if isinstance(answer, dict):
        raise RowError("the answer is an object, not text or a number")
    worked = (str(answer).lower() if isinstance(answer, bool) else as_text(answer)).strip()
    if not isinstance(answer, str) and re.fullmatch(r"-?\d{1,3}\.\d{3}", worked):
        return {"answer": worked, "decimal_point": True}  # As text, this could be a German thousand.
    # GSM8K and similar sets put the final answer on a last line after this mark. Elsewhere it opens a heading.
    _, mark, final = worked.rpartition("####")
    is_listing = re.match(r"""\[\s*["'{]""", worked)  # Such as the tests of a program that draws a grid.
    final = final.strip() if mark and "\n" not in final.strip() and not is_listing else worked
    return ({"answer": final} | ({"solution": worked} if worked != final else {})) if final else {}
