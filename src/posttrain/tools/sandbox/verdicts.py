"""Read the reward from what a task's tests printed or wrote, by the rules of the task's format."""

import json
import math
import re
from collections.abc import Callable

from posttrain.data.harbor import unpack
from posttrain.tools.sandbox.task import Task
from posttrain.tools.session import SessionError

REWARD_FILES = ("reward.json", "reward.txt")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m|\r")
# Only the last summary is pytest's own. The output that it quotes before that is the model's code's.
_SUMMARY = re.compile(r"^=+ short test summary info =+$", re.MULTILINE)
_OUTCOME = re.compile(r"^(PASSED|FAILED|ERROR|XFAIL) (.+)", re.MULTILINE)
Outcomes = list[tuple[str, str]]
"""Each test's outcome stands with the rest of its line in pytest's summary."""


def _outcomes(output: str) -> Outcomes:
    _, *summaries = _SUMMARY.split(_COLOURS.sub("", output))
    return _OUTCOME.findall("".join(summaries[-1:]))


def _swe_gym(task: Task, outcomes: Outcomes) -> bool:
    """The rows' names of tests end at their first space, so several tests can share one, and all must pass."""
    names = [(rest.split()[0], outcome in ("PASSED", "XFAIL")) for outcome, rest in outcomes]
    passed, failed = ({name for name, good in names if good == side} for side in (True, False))
    return {test.split()[0] for test in task.expected} <= passed - failed


def _r2e_gym(task: Task, outcomes: Outcomes) -> bool:
    """Every test must end as it does with the real fix, also one that fails there."""
    named = ((outcome, ".".join(rest.split("::")[1:])) for outcome, rest in outcomes if outcome != "XFAIL")
    found = {name.partition(" - ")[0]: outcome for outcome, name in named}
    expected = {_COLOURS.sub("", name).partition(" - ")[0]: outcome for name, outcome in task.expected.items()}
    return bool(found) and found == expected


def _harbor(task: Task, status: int, read: Callable[[str], str | None]) -> float:
    """Return the entry `reward`, or the mean of several that have other names, between 0 and 1."""
    # The model's code runs under the tests, and could otherwise write the file that they do not.
    named = [name for name in REWARD_FILES if any(name.encode() in unpack(file) for file in task.tests.values())]
    if (text := next(filter(None, map(read, named or REWARD_FILES)), None)) is None:
        if status in (0, 126, 127):
            raise SessionError("the tests wrote no reward file")
        return 0.0  # They have crashed on what the model made.
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {"reward": text}
        values = [float(given["reward"])] if "reward" in given else [float(each) for each in given.values()]
    except (ValueError, TypeError):
        values = []
    if not values or not all(map(math.isfinite, values)):
        raise SessionError("the tests' reward file holds no number")
    return min(1.0, max(0.0, sum(values) / len(values)))


def reward_of(task: Task, status: int, output: str, read: Callable[[str], str | None]) -> float:
    """`read` gives the text of a file that the tests wrote to /logs/verifier."""
    if task.verdict == "harbor":
        return _harbor(task, status, read)
    if task.verdict == "status":
        return float(status == 0)
    outcomes = _outcomes(output)
    if status == 1 and not any(outcome in ("FAILED", "ERROR") for outcome, _ in outcomes):
        return 0.0  # pytest's status says that tests failed, so this summary is not its own.
    return float((_swe_gym if task.verdict == "swe-gym" else _r2e_gym)(task, outcomes))
