"""Lay out the rows that a generate stage writes, so that a later stage reads them as their prompts were read."""

import json
from typing import Any

from posttrain.chat.parsing import Reply, split_reasoning
from posttrain.data.flags import says_bad
from posttrain.data.normalise import REFERENCES, Row
from posttrain.data.values import TrackedColumns
from posttrain.recipe.source import FIELDS

# A normalised row holds the other fields, with whatever only their own source could say about them.
_PASSED_ON = {"reward", "dataset", "id", "demonstrations", "solution", "label"}


def columns_to_pass_on(columns: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that normalising has not read, which a later stage's rewards, tools or `where` may."""
    read = columns.asked if isinstance(columns, TrackedColumns) else set()
    # Beside a reference, a bad label is that of a reply which is not written, and would be taken for the reference's.
    kept = _PASSED_ON - ({"label"} if columns.keys() & REFERENCES and says_bad(dict.get(columns, "label")) else set())
    own = {name: value for name, value in columns.items() if name in kept or name not in (*FIELDS, *read)}
    return dict(json.loads(json.dumps(own, default=str)))


def _shared_fields(row: Row) -> Row:
    return {name: row[name] for name in ("tools", "language") if name in row}


def prompt_row(row: Row, pass_rate: float) -> Row:
    reference: Row = {name: row[name] for name in ("answer", "instruction_id_list", "kwargs") if name in row}
    reference |= {"answer": float(row["answer"])} if row.get("decimal_point") else {}
    reference |= {"ground_truth": json.dumps(row["constraint"])} if "constraint" in row else {}
    return {"prompt": row["prompt"], **_shared_fields(row), **reference, **row["passed_on"], "pass_rate": pass_rate}


def reply_row(row: Row, reply: Reply) -> Row:
    """Return a conversation in which only the new reply is learned."""
    history = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row["prompt"]]
    # Only a block at the start is reasoning, and the reply's answer is what follows it.
    reasoning = split_reasoning(reply.text)[0] if reply.answer.strip() != reply.text.strip() else ""
    turn = {"role": "assistant", "content": reply.answer.strip()} | (
        {"reasoning_content": reasoning} if reasoning else {}
    )
    return {"messages": [*history, turn]} | _shared_fields(row)
