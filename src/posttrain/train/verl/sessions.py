"""On veRL one process runs all episodes, so their sessions are dealt out to the nodes, each of which has sandboxes."""

from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row
from posttrain.recipe.tools import SandboxTool, Tool
from posttrain.tools.episodes import Opener
from posttrain.tools.session import Session, SessionError, ToolResult
from posttrain.tools.toolbox import Toolbox

MAX_EPISODES = 8192


class _NodeSessions:
    def __init__(self, tool: Tool, folder: Path) -> None:
        self.provider = Toolbox([tool], {0: folder}).providers[0]
        self.sessions: dict[str, Session] = {}

    def run(self, name: str, row: Row | None, method: str, *arguments: Any) -> Any:
        if row is not None:
            self.sessions[name] = self.provider.open(row, None)
        return getattr(self.sessions.pop(name) if method == "close" else self.sessions[name], method)(*arguments)


class _RemoteSession(Session):
    def __init__(self, node: Any, row: Row) -> None:
        self.node, self.name = node, uuid4().hex
        self.unsent: Row | None = row

    def _run(self, method: str, *arguments: Any) -> Any:
        row, self.unsent = self.unsent, None
        try:
            return ray.get(self.node.run.remote(self.name, row, method, *arguments))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise SessionError(f"its node's sandboxes are gone ({type(error).__name__})") from None

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return ToolResult(*self._run("call", name, arguments))

    def reward(self, reply: Reply) -> float:
        return float(self._run("reward", reply))

    def close(self) -> None:
        self.node.run.remote(self.name, self.unsent, "close")


def on_all_nodes(toolbox: Toolbox) -> Opener:
    """Return an opener that gives each episode's sandbox to the next node. Other tools stay on this one."""
    actor = ray.remote(num_cpus=0, max_concurrency=MAX_EPISODES)(_NodeSessions)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    nodes = {
        index: [actor.options(scheduling_strategy=place).remote(tool, toolbox.files[index]) for place in places]
        for index, tool in enumerate(toolbox.tools)
        if isinstance(tool, SandboxTool)
    }

    def open_sessions(number: int, row: Row, starts: dict[int, Any]) -> dict[int, Session]:
        here = toolbox.open(row, {index: start for index, start in starts.items() if index not in nodes})
        return here | {i: _RemoteSession(nodes[i][number % len(places)], row) for i in starts if i in nodes}

    return open_sessions
