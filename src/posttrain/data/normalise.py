"""Convert a raw row in any known layout to the one layout of its kind: SFT, preference, prompts or feedback."""

import json
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from posttrain.chat.parsing import Message
from posttrain.data import layouts
from posttrain.data.drops import BAD_REPLY
from posttrain.data.flags import FEEDBACK, NO_RATED_REPLY, LabelMeaning, is_bad, is_desirable, is_masked_row
from posttrain.data.markup import extract_tools, parse_inline_calls, split_tagged_reasoning
from posttrain.data.messages import ROLES, conversation, declared_tools
from posttrain.data.multiple_choice import insert_options, reply_to_options, with_letter
from posttrain.data.prefix_files import SUFFIX
from posttrain.data.raw import MAX_CHARACTERS, MAX_DEPTH, MAX_MESSAGES, TOO_DEEP, TOO_LARGE
from posttrain.data.values import (
    TrackedColumns,
    as_columns,
    as_fields,
    as_text,
    as_word,
    depth_exceeds,
    from_json,
    maybe_messages,
)
from posttrain.recipe.common import RowKind, as_list
from posttrain.recipe.source import PROMPT_COLUMNS, REPLY_COLUMNS
from posttrain.utils.errors import RowError

Row = dict[str, Any]

LISTS = ("messages", "conversations", "source_prompt")
SIDES = ("chosen", "rejected")
# These columns hold what a model wrote, and what it is checked against.
GENERATED = ("output", "completion", "response")
REFERENCES = (
    *(name for name in layouts.ANSWER_COLUMNS if name not in GENERATED),
    "reward_model",
    "instruction_id_list",
)
# Anthropic's HH data and Dolci's RL data flatten conversations to text.
_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_DOLCI_TURN = re.compile(r"(?:^|\n)(system|user|assistant): ")


@dataclass(frozen=True)
class Conventions:
    """This holds what one row cannot tell and its source can: what `label` means, and how an answer names an option."""

    heed_labels: bool = False
    """If this is set, a reply that is labelled as bad is left out."""
    label: LabelMeaning | None = None
    readings: Counter[str] = field(default_factory=Counter)

    def rejects(self, given: TrackedColumns) -> bool:
        return self.heed_labels and is_bad(given, self.label)


def kind_of(raw: Any) -> RowKind:
    given = as_fields(raw, "the row") if isinstance(raw, dict) else {}
    if given.keys() & layouts.PAIR_COLUMNS:
        return "preference"
    if given.keys() & {"harbor", "test_patch", "expected_output_json"} or given.keys() >= {"test", "files"}:
        return "prompts"  # It is an agent's task.
    no_reply = given.keys().isdisjoint((*LISTS, *REPLY_COLUMNS)) and given.keys() & REFERENCES
    return "prompts" if no_reply or given.keys() & {"ground_truth", "reward_model", "instruction_id_list"} else "sft"


def normalise(raw: Any, kind: RowKind, conventions: Conventions | None = None) -> Row:
    """Raise `RowError` if the row is unusable. Without the source's `conventions`, no label leaves a row out."""
    given = layouts.standard_columns(as_columns(raw), pairs=kind == "preference")
    readers = {"sft": _sft, "preference": _preference, "prompts": _prompts, "feedback": _feedback}
    row = readers[kind](given, conventions or Conventions())
    tools, turns = _tools(given), row.get("messages", row.get("prompt", []))
    # A prompt without calls keeps its own notation, which the user's reward may read.
    if kind != "prompts" or any("tool_calls" in turn for turn in turns):
        replies = [message for message in all_messages(row) if message["role"] == "assistant"]
        tools = extract_tools(turns, tools, replies)
    if tools:
        row["tools"] = tools
    if isinstance(prefix := given.get("prefix"), str) and prefix.strip().endswith(SUFFIX):
        row["prefix"] = posixpath.normpath(prefix.strip().replace("\\", "/"))
    # Only what is passed on as it came can be deep.
    calls = [message["tool_calls"] for message in all_messages(row) if "tool_calls" in message]
    if depth_exceeds([*calls, tools, row.get("kwargs"), row.get("constraint")], MAX_DEPTH):
        raise RowError(TOO_DEEP)
    try:
        written = json.dumps(row, ensure_ascii=False)
        written.encode()
    except (ValueError, TypeError):
        raise RowError("the row holds half a surrogate pair or something else that is not text") from None
    if len(written) > MAX_CHARACTERS:
        raise RowError(TOO_LARGE)
    return row


def all_messages(row: Row) -> list[Message]:
    if "text" in row:
        return [{"role": "user", "content": row["text"]}]
    return [message for key in ("messages", "prompt", "completion", *SIDES) for message in row.get(key, [])]


def without_reasoning(row: Row) -> Row:
    for message in all_messages(row):
        message.pop("reasoning_content", None)
    return row


def questions(row: Row) -> list[str]:
    """Return the user's messages, or a plain text as a whole."""
    return [message["content"] for message in all_messages(row) if message["role"] == "user"]


def last_question(row: Row) -> str:
    """Return the user's last message, which is empty for a row without a prompt."""
    return "".join(questions(row)[-1:])


def _first(given: TrackedColumns, keys: tuple[str, ...]) -> Any:
    return next((given[key] for key in keys if given.peek(key) not in (None, "", [])), None)


def _tools(given: TrackedColumns) -> list[Any]:
    tools = as_list(from_json(_first(given, ("tools", "functions")), "the tools") or [])
    if not tools:
        holders = (maybe_messages(given.peek(key)) for key in (*LISTS, "prompt", "chosen"))
        tools = next(filter(None, map(declared_tools, holders)), [])
    tools = [from_json(tool, "the tools") for tool in tools]
    tools = [schema for tool in tools for schema in layouts.tool_schemas(tool)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the tools are not a list of objects")
    return tools


def _turns(value: Any, role: str, given: TrackedColumns) -> list[Message]:
    """Read a list of messages, one message, or the text of one in the given role."""
    value = maybe_messages(value)
    items = as_list(value) if isinstance(value, list | dict) else [{"role": role, "content": value}]
    return conversation(items, given.ignored)


def _parse_markup(*lists: list[Message]) -> None:
    """Move reasoning and calls from the text into fields, which the model's template then writes."""
    split_tagged_reasoning([message for messages in lists for message in messages])
    for messages in lists:
        messages[:] = parse_inline_calls(messages)


def _unflattened(value: Any, turn: re.Pattern[str]) -> Any:
    if not isinstance(value, str) or not turn.match(value):
        return value
    _, *pieces = turn.split(value)
    turns = [{"role": role, "content": said.strip()} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return turns if turns[-1]["content"] else turns[:-1]


def _raw_prompt(given: TrackedColumns) -> Any:
    if listed := _first(given, LISTS):
        return from_json(listed, "the messages")
    asked = maybe_messages(_first(given, PROMPT_COLUMNS))
    asked = _unflattened(asked, _DOLCI_TURN) if given.filled(["ground_truth"]) else asked
    if isinstance(asked, list | dict) or (asked is None and "input" not in given):
        return asked
    _check_one_prompt(given)
    if asked is None and isinstance(listed := maybe_messages(given["input"]), list):
        return listed
    parts = [as_text(part) for part in (asked, given.get("input"), given.get("context")) if part not in (None, [])]
    return "\n\n".join(part for part in dict.fromkeys(parts) if part.strip())


def _check_one_prompt(given: TrackedColumns) -> None:
    """Raise `RowError` if two columns could be the prompt, unless one merely wraps the other in a template."""
    filled = [(key, said.strip()) for key in (*PROMPT_COLUMNS, "text") if isinstance(said := given.peek(key), str)]
    for (first, one), (second, other) in pairwise(pair for pair in filled if pair[1]):
        if one not in other and other not in one:
            raise RowError(f"both `{first}` and `{second}` could be the prompt: say with `columns` what each is")


def _conversation(given: TrackedColumns) -> list[Message]:
    """Return the system prompt, the history and the question, or the whole list of messages."""
    if (asked := _raw_prompt(given)) is None:
        return []
    history = from_json(given.get("history"), "the history's turns") or []
    if not isinstance(history, list) or len(history) > MAX_MESSAGES:
        raise RowError(f"the history is not a list of up to {MAX_MESSAGES:,} pairs")
    turns = []
    for item in history:
        if not isinstance(item, dict) and not (isinstance(item, list) and len(item) == 2):
            raise RowError("the history is not a list of pairs")
        for value, role in [(item, "")] if isinstance(item, dict) else zip(item, ("user", "assistant"), strict=True):
            turns += _turns(value, role, given)
    return _with_system(turns + _turns(asked, "user", given), given)


def _with_system(turns: list[Message], given: TrackedColumns) -> list[Message]:
    if not turns or turns[0]["role"] == "system" or not (system := _first(given, ("system", "system_prompt"))):
        return turns
    return _turns(layouts.system_message(system), "system", given) + turns


def _missing(what: str, given: TrackedColumns) -> RowError:
    return RowError(f"no {what} (the columns are {', '.join(given)[:200]}; `columns` can say which to read)")


def _checked_opening(turns: list[Message], given: TrackedColumns) -> list[Message]:
    if not turns:
        raise _missing("prompt", given)
    opening = [turn for turn in turns if turn["role"] != "system"][:1]
    if not opening or opening[0]["role"] != "user" or not opening[0]["content"].strip():
        raise RowError("the conversation does not open with a user's message")
    return turns


def _sft(given: TrackedColumns, conventions: Conventions) -> Row:
    turns = _conversation(given)
    if not turns and "text" in given and not given.keys() & {*REPLY_COLUMNS, *SIDES}:
        if not as_text(given["text"]).strip():
            raise RowError("the text is empty")
        return {"text": as_text(given["text"])}
    replied = _checked_opening(turns, given)[-1]["role"] == "assistant" or given.filled(REPLY_COLUMNS)
    if replied and (conventions.rejects(given) or is_masked_row(given)):
        raise RowError(BAD_REPLY)
    options = insert_options(turns, given, bool(given.filled(LISTS)))
    if turns[-1]["role"] != "assistant":
        reply = options and reply_to_options(options, given, conventions.readings)
        if (reply := _first(given, REPLY_COLUMNS) if reply is None else reply) is not None:
            turns += _turns(reply, "assistant", given)
    if not any(turn["role"] == "assistant" and "weight" not in turn for turn in turns):
        has_column = given.keys() & {*LISTS, *REPLY_COLUMNS}
        raise RowError("no reply to learn from") if has_column else _missing("reply", given)
    _check_masked_roles(given)
    _parse_markup(turns)
    return {"messages": turns}


def _check_masked_roles(given: TrackedColumns) -> None:
    """Check NeMo's `mask`, which names the speakers whose turns carry no loss."""
    masked = {ROLES.get(name.strip()) for name in as_word(given.peek("mask")).split(",")}
    if "assistant" in masked:
        raise RowError("`mask` hides the assistant's turns, and no others are learned")
    if "user" in masked:
        given.asked.add("mask")


def _with_own_reply_chosen(given: TrackedColumns) -> TrackedColumns:
    """Make the row's own reply, which is all that follows its last question, the chosen side."""
    whole = _checked_opening(_conversation(given), given)
    if whole[-1]["role"] != "assistant" and (reply := _first(given, REPLY_COLUMNS)) is not None:
        whole += _turns(reply, "assistant", given)
    rejected = _turns(given["rejected"], "assistant", given)
    if rejected and rejected[0]["role"] != "assistant":
        return given | {"chosen": whole, "rejected": _with_system(rejected, given)}
    asked = max(index for index, turn in enumerate(whole) if turn["role"] == "user") + 1
    return given | {"chosen": whole, "rejected": whole[:asked] + rejected}


def _preference(given: TrackedColumns, conventions: Conventions) -> Row:
    if "chosen" not in given and given.filled(layouts.REJECTED_ONLY):
        given = _with_own_reply_chosen(given)
    if "chosen" not in given or "rejected" not in given:
        raise _missing("`chosen` and `rejected`", given)
    chosen, rejected = (_turns(_unflattened(given[side], _HH_TURN), "assistant", given) for side in SIDES)
    if chosen == rejected:
        raise RowError("the chosen and rejected replies are the same")
    if chosen and chosen[0]["role"] != "assistant":
        # Each side is a whole conversation, and the prompt is what they share.
        shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
        prompt, chosen, rejected = _with_system(chosen[:shared], given), chosen[shared:], rejected[shared:]
    else:
        prompt = _conversation(given | {"prompt": _unflattened(given.peek("prompt"), _HH_TURN)})
        if prompt[-1:] == chosen:  # Many sets repeat the chosen reply at the end of `messages`.
            prompt.pop()
        if prompt and prompt[-1]["role"] == "assistant":
            raise RowError("the prompt already ends in a reply")
    if any(not side or side[0]["role"] != "assistant" or "weight" in side[0] for side in (chosen, rejected)):
        raise RowError("the two sides are not replies to one prompt")
    _checked_opening(prompt, given)
    if given.filled(("choices", "options")):  # In a pair, `option_a` and `option_b` are the two replies.
        insert_options(prompt, given, bool(given.filled(LISTS)))
    _parse_markup(prompt, chosen, rejected)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _feedback(given: TrackedColumns, conventions: Conventions) -> Row:
    """Read a reply with its label. The reply is all that follows the conversation's last question."""
    if given.keys() & layouts.PAIR_COLUMNS:
        raise RowError("the row is a pair, which is for a `dpo` stage")
    desirable = is_desirable(given)
    turns = _sft(given.without(FEEDBACK), replace(conventions, heed_labels=False)).get("messages")
    if not turns:
        raise _missing("prompt and reply", given)
    asked = max(index for index, turn in enumerate(turns) if turn["role"] == "user") + 1
    if not any(turn["role"] == "assistant" and "weight" not in turn for turn in turns[asked:]):
        raise RowError("no reply follows the last question")
    return {"prompt": turns[:asked], "completion": turns[asked:], "desirable": desirable}


def _prompts(given: TrackedColumns, conventions: Conventions) -> Row:
    turns = _checked_opening(_conversation(given), given)
    options = insert_options(turns, given, bool(given.filled(LISTS)))
    split_tagged_reasoning(turns)
    last = turns.pop() if turns[-1]["role"] == "assistant" else None
    turns = parse_inline_calls(turns)
    # A reply that is not to be learned is no reference either.
    reply = last["content"] if last and "weight" not in last else None
    generated = last or given.filled(GENERATED)
    if (generated or given.filled(REPLY_COLUMNS)) and conventions.rejects(given):
        if not generated:
            raise RowError(NO_RATED_REPLY)
        if not given.filled(REFERENCES):
            raise RowError(BAD_REPLY)
        given, reply = given.without(GENERATED), None
    if options:
        given = with_letter(options, given, reply, conventions.readings)
    return {"prompt": turns} | layouts.reward_fields(given, reply)
