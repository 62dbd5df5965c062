"""`Toolbox` offers tools to rows and calls them. `EpisodeRunner` runs the multi-turn episodes that use them.

An episode only ever grows by tokens: what was sampled is never decoded and encoded again, and no turn is re-rendered.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.chat.parsing import Reply, ToolCall, read_calls
from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.normalise import Row, last_question
from posttrain.data.row_filter import matches_where
from posttrain.inference.rollout import Rollout, Sampling
from posttrain.recipe.rewards import FunctionTool, Search, Tool
from posttrain.rewards import sandbox
from posttrain.rewards.base import NoVerdictError
from posttrain.rewards.user_code import ANY_KEYWORD, read_columns
from posttrain.tools.host import ToolDescription, ToolResult
from posttrain.utils.errors import InputError, RowError
from posttrain.utils.processes import cores

States = dict[int, bytes | None]
"""An episode has one state for each offered tool, by the tool's index."""
Sampler = Callable[[list[list[int]], Sampling], list[Rollout]]

MAX_CALLS_PER_TURN = 16
FROM_THE_EPISODE = ("prompt", "messages", "completion", "stopped")


class Toolbox:
    def __init__(self, tools: Sequence[Tool], files: dict[int, Path]) -> None:
        self.tools, self.files = tools, files
        self.descriptions = [self._describe(index) for index in range(len(tools))]
        self.owners: dict[str, int] = {}
        for index, description in enumerate(self.descriptions):
            for schema in description.schemas:
                if self.owners.setdefault(schema["name"], index) != index:
                    raise InputError(f"Two tools are named '{schema['name']}'. Rename one.")

    @property
    def has_reward(self) -> bool:
        return any(description.has_reward for description in self.descriptions)

    def offer(self, row: Row, columns: dict[str, Any]) -> Row:
        """Return the row with its tools' schemas and the columns that they read, or raise `RowError`."""
        declared = {str(tool.get("function", tool).get("name")) for tool in row.get("tools", [])}
        if lacking := declared - self.owners.keys():
            raise RowError(f"it declares the tool '{min(lacking)[:40]}', which is not among `tools`")
        schemas = [
            schema
            for tool, description in zip(self.tools, self.descriptions, strict=True)
            for schema in description.schemas
            if matches_where(tool.where, columns) and (not declared or schema["name"] in declared)
        ]
        offered = {key: value for key, value in row.items() if key != "tools"} | ({"tools": schemas} if schemas else {})
        indices = self._offered_indices(offered)
        read = {name: value for index in indices for name, value in self._read_columns(index, row, columns).items()}
        if read:
            offered["given"] = json.loads(json.dumps(read, default=str))
        if (rewarding := sum(self.descriptions[index].has_reward for index in indices)) > 1:
            raise RowError("two classes with a reward are offered. Tell them apart with `where`")
        if any(self.descriptions[index].stateful for index in indices):
            self.begin(offered)
        return offered | ({"environment": True} if rewarding else {})

    def begin(self, row: Row) -> States:
        known = _hook_arguments(row)
        try:
            return {index: self._call_host(index, "begin", known) for index in self._offered_indices(row)}
        except NoVerdictError as error:
            raise RowError(f"its environment cannot start: {error}") from None

    def run(self, row: Row, states: States, call: ToolCall | str) -> ToolResult:
        """Run one call and update `states`. Whatever goes wrong becomes the result, for the model to read."""
        if isinstance(call, str):  # The call could not be parsed, and this says why.
            return _error(call)
        if call["name"] not in (names := [schema["name"] for schema in row["tools"]]):
            return _error(f"there is no tool '{call['name'][:60]}'. There are: {', '.join(names)}.")
        index = self.owners[call["name"]]
        try:
            limit = self.tools[index].max_output
            result: ToolResult = self._call_host(index, "run", states[index], call["name"], call["arguments"], limit)
        except NoVerdictError as error:
            return _error(f"{error}.")
        states[index] = result.state
        return result

    def reward(self, row: Row, states: States, reply: Reply) -> float | str | None:
        """Return the environment's score, why it gave none, or None if no offered tool has a reward."""
        for index in (index for index in states if self.descriptions[index].has_reward):
            known = _hook_arguments(row) | {"completion": reply.answer, "stopped": reply.stopped}
            try:
                score: float | None = self._call_host(index, "reward", states[index], known)
            except NoVerdictError as error:
                return str(error)
            return "it returned None" if score is None else score
        return None

    def _offered_indices(self, row: Row) -> list[int]:
        return sorted({self.owners[schema["name"]] for schema in row.get("tools", [])})

    def _read_columns(self, index: int, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        reads = self.descriptions[index].reads
        wanted = {name: reads[name] for name in reads if name not in (ANY_KEYWORD, *FROM_THE_EPISODE)}
        return (dict(columns) if ANY_KEYWORD in reads else {}) | read_columns(wanted, row, columns, "the environment")

    def _describe(self, index: int) -> ToolDescription:
        try:
            return self._call_host(index, "describe")
        except NoVerdictError as error:
            tool = self.tools[index]
            label = Path(tool.path).name if isinstance(tool, FunctionTool) else tool.kind
            raise InputError(f"The tool {label} cannot be loaded: {error}") from None

    def _call_host(self, index: int, *arguments: Any) -> Any:
        tool = self.tools[index]
        name = tool.function if isinstance(tool, FunctionTool) else None
        host_args = (tool.kind, str(self.files.get(index)), name, isinstance(tool, Search) and tool.results)
        return sandbox.call("posttrain.tools.host:ToolHost", host_args, arguments, tool.timeout, "the tool")


def _error(message: str) -> ToolResult:
    return ToolResult(f"Error: {message}", failed=True)


def _hook_arguments(row: Row) -> dict[str, Any]:
    return dict(row.get("given", {})) | {"prompt": last_question(row), "messages": row["prompt"]}


class Question(NamedTuple):
    ids: list[int]
    row: Row


@dataclass(frozen=True, kw_only=True)
class Episode(Rollout):
    """An episode is a rollout whose `ids` and `logps` are those of all its turns."""

    sequence: TokenSequence
    """This also holds the prompt and the tools' results, which carry no loss."""
    reply: Reply
    """This is the last turn. It has no answer if the episode was cut off."""
    calls: int
    failed_calls: int
    turn_tokens: tuple[int, ...] = ()

    @property
    def longest_turn(self) -> int:
        return max(self.turn_tokens, default=0)


@dataclass
class _OpenEpisode:
    row: Row
    ids: list[int]
    mask: list[bool]
    states: States
    turns: list[Rollout] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    end: Rollout | None = None

    def extend(self, ids: list[int], sampled: bool) -> None:
        self.ids, self.mask = self.ids + ids, self.mask + [sampled] * len(ids)


@dataclass(frozen=True)
class EpisodeRunner:
    toolbox: Toolbox
    renderer: Renderer
    max_turns: int
    max_length: int | None
    thinking: bool
    heartbeat: Callable[[], None] = lambda: None
    threads: int = field(default_factory=cores)

    def run(self, questions: list[Question], sampling: Sampling, sample: Sampler) -> list[Rollout]:
        """Run the episodes together, turn by turn. One that cannot start or be sampled gives a failed rollout."""
        # The replies to one question are compared, so they start from one state, even if it is drawn at random.
        rows = {id(row): row for _, row in questions}
        begun = {key: self._begin(row) for key, row in rows.items()}
        episodes = []
        for ids, row in questions:
            states, failure = begun[id(row)]
            episodes.append(_OpenEpisode(row, ids, [False] * len(ids), dict(states), end=failure))
        while indices := [index for index, episode in enumerate(episodes) if episode.end is None]:
            active = [episodes[index] for index in indices]
            settings = sampling.for_prompts(indices, turn=len(active[0].turns))
            for episode, turn in zip(active, sample([episode.ids for episode in active], settings), strict=True):
                episode.turns.append(turn)
            with ThreadPoolExecutor(self.threads) as threads:
                replies = [self.renderer.reply(episode.ids, episode.turns[-1].ids) for episode in active]
                outputs = list(threads.map(self._run_calls, active, replies))
            for episode, reply, texts in zip(active, replies, outputs, strict=True):
                if episode.end is None:
                    self._append_results(episode, reply, texts, sampling.max_new_tokens)
        return [episode.end for episode in episodes if episode.end]

    def _begin(self, row: Row) -> tuple[States, Rollout | None]:
        self.heartbeat()
        try:
            return self.toolbox.begin(row), None
        except RowError as error:
            return {}, Rollout([], [], str(error))

    def _run_calls(self, episode: _OpenEpisode, reply: Reply) -> list[str]:
        """Run the latest turn's tool calls and return their results. If there are none, the episode has ended."""
        self.heartbeat()
        if (turn := episode.turns[-1]).fault:
            episode.end = turn
            return []
        episode.extend(turn.ids, sampled=True)
        calls = read_calls(reply.answer, episode.row["tools"]) if episode.row.get("tools") else []
        if not calls or not reply.stopped or len(episode.turns) == self.max_turns:
            self._finish(episode, reply, cut_off=bool(calls))
            return []
        if len(calls) > MAX_CALLS_PER_TURN:
            calls = [f"Make at most {MAX_CALLS_PER_TURN} calls at once. None was run."]
        results = [self.toolbox.run(episode.row, episode.states, call) for call in calls]
        episode.results += results
        return [result.text for result in results]

    def _append_results(self, episode: _OpenEpisode, reply: Reply, texts: list[str], room: int) -> None:
        ids = self.renderer.after_calls(texts, self.thinking)
        if self.max_length and len(episode.ids) + len(ids) + room > self.max_length:
            self._finish(episode, reply, cut_off=True)
        else:
            episode.extend(ids, sampled=False)

    def _finish(self, episode: _OpenEpisode, reply: Reply, cut_off: bool) -> None:
        # A number among a call's arguments is no answer.
        reply = replace(reply, answer="", stopped=False) if cut_off else reply
        episode.end = Episode(
            ids=[id for turn in episode.turns for id in turn.ids],
            logps=[logp for turn in episode.turns for logp in turn.logps],
            version=min((turn.version for turn in episode.turns), key=lambda each: -1 if each is None else each),
            sequence=TokenSequence(episode.ids, episode.mask),
            reply=replace(reply, earned=self.toolbox.reward(episode.row, episode.states, reply)),
            calls=len(episode.results),
            failed_calls=sum(result.failed for result in episode.results),
            turn_tokens=tuple(len(turn.ids) for turn in episode.turns),
        )
