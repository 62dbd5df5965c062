"""Host one tool in a worker process: describe it, start its episodes, and run their calls."""

import inspect
import json
import pickle
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.redaction.secrets import redact
from posttrain.rewards.user_code import (
    as_score,
    call_by_name,
    load_function,
    read_parameters,
    resolve_coroutine,
    siblings_of,
)
from posttrain.tools.session import ToolResult, shortened
from posttrain.tools.signatures import ToolSignature

# `get_reward` is TRL's name.
REWARD_NAMES = ("reward", "get_reward")


class ToolDescription(NamedTuple):
    schemas: list[dict[str, Any]]
    reads: dict[str, bool]
    """This says whether each column that a class reads is required. `ANY_KEYWORD` stands for all of them."""
    stateful: bool
    has_reward: bool


def _built_in(kind: str, path: str, results: int) -> Any:
    """These take seconds to import, which the process of each live episode must not pay."""
    from posttrain.data.read import read_documents
    from posttrain.tools.builtin import calculator, make_search_tool

    return make_search_tool(read_documents(Path(path)), results) if kind == "search" else calculator


class ToolHost:
    def __init__(self, kind: str, path: str, name: str | None, results: int, live: bool) -> None:
        self.live = live
        self.instance: Any = None
        self.importable = siblings_of(path).importable if kind == "function" else nullcontext
        self.target: Any = (
            load_function(path, name, usual_names=(), classes=True)
            if kind == "function"
            else _built_in(kind, path, results)
        )
        self.stateful = inspect.isclass(self.target)
        members = dict(inspect.getmembers(self.target, inspect.isfunction)) if self.stateful else {}
        self.reward_name = next((key for key in REWARD_NAMES if key in members), None)
        self.hooks = [members[key] for key in ("__init__", "reset", self.reward_name) if key in members]
        self.signatures = {
            key: ToolSignature(key, method, not isinstance(inspect.getattr_static(self.target, key), staticmethod))
            for key, method in members.items()
            if not key.startswith("_") and key not in ("reset", *REWARD_NAMES, *["close"] * live)
        }
        if not self.stateful:
            self.signatures = {(key := name or self.target.__name__): ToolSignature(key, self.target)}
        if live and not self.stateful:
            raise TypeError("`live` is for a class")
        if not self.signatures:
            raise TypeError("the class has no public method to offer as a tool")

    def __call__(self, action: str, *arguments: Any) -> Any:
        with self.importable():
            return getattr(self, action)(*arguments)

    def describe(self) -> ToolDescription:
        reads: dict[str, bool] = {}
        for hook in self.hooks:
            reads |= {name: required or reads.get(name, False) for name, required in read_parameters(hook).items()}
        reads.pop("self", None)
        schemas = [each.schema() for each in self.signatures.values()]
        return ToolDescription(schemas, reads, self.stateful, bool(self.reward_name))

    def begin(self, known: dict[str, Any], seed: int | None = None) -> bytes | None:
        """Start an episode. A live instance stays here, and gets its group's random numbers from `seed`."""
        if self.live:
            for name in {"random", "numpy.random"} & sys.modules.keys():
                sys.modules[name].seed(seed)
        instance = call_by_name(self.target, known)
        if hasattr(instance, "reset") and call_by_name(instance.reset, known) is not None:
            raise TypeError("reset() returns something that the model would never see. Put it in the row's prompt")
        self.instance = instance if self.live else None
        return self._pickled(instance)

    def check(self, known: dict[str, Any]) -> None:
        self.begin(known)
        self.close()

    def _pickled(self, instance: Any) -> bytes | None:
        try:
            return None if self.live or instance is None else pickle.dumps(instance)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(f"its state cannot be copied ({error}). Give the tool `live: true`") from None

    def close(self) -> None:
        instance, self.instance = self.instance, None
        if hasattr(instance, "close"):
            resolve_coroutine(instance.close())

    def run(
        self, state: bytes | None, name: str, arguments: dict[str, Any], max_output: int
    ) -> tuple[ToolResult, bytes | None]:
        instance = pickle.loads(state) if state else self.instance
        try:
            function = getattr(instance, name) if self.stateful else self.target
            result = resolve_coroutine(function(**self.signatures[name].validate(arguments)))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            failed = False
        except Exception as error:
            # A client's error may quote its key, and an episode is stored, shown and trained on.
            text, failed = redact(f"Error: {str(error) or type(error).__name__}", results=True), True
        return ToolResult(shortened(text, max_output), failed), self._pickled(instance)

    def reward(self, state: bytes | None, known: dict[str, Any]) -> float | None:
        assert self.reward_name is not None
        return as_score(call_by_name(getattr(pickle.loads(state) if state else self.instance, self.reward_name), known))
