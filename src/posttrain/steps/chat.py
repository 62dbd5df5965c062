"""This runs `posttrain chat`, which prompts a model and runs its tool calls exactly as training and evaluation do."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import logging

from posttrain.chat.parsing import Message, Reply, ToolCall, read_calls
from posttrain.chat.render import Renderer
from posttrain.data.read import NAMES, find_documents
from posttrain.inference.generate import generate
from posttrain.model.load import load_model
from posttrain.recipe.tools import TOOL_KINDS, FunctionTool, Search, Tool
from posttrain.sizing.dims import context_length
from posttrain.steps.download import part_name
from posttrain.tools.session import Session, SessionError, ToolResult
from posttrain.tools.toolbox import Toolbox
from posttrain.utils.errors import InputError, RowError, StepError
from posttrain.utils.files import write_json

MAX_TURNS = 16


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _file_of(tool: Tool, cleanup: ExitStack) -> Path:
    """Return a function's file, or a folder with a search's documents as a run would have stored them."""
    if isinstance(tool, FunctionTool):
        return Path(tool.path)
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    if isinstance(tool, Search):
        paths = find_documents(tool.documents)
        names = [os.path.relpath(path, os.path.commonpath([each.parent for each in paths])) for path in paths]
        for index, (name, path) in enumerate(zip(names, paths, strict=True)):
            (folder / part_name(index, name)).symlink_to(path)
        write_json(folder / NAMES, names)
    return folder


class _Tools:
    """The tools' sessions start with the first question, and keep their state until the chat ends."""

    def __init__(self, tools: list[Tool], cleanup: ExitStack) -> None:
        self.toolbox = Toolbox(tools, {index: _file_of(tool, cleanup) for index, tool in enumerate(tools)})
        self.cleanup, self.sessions = cleanup, dict[int, Session]()
        self.row: dict[str, Any] = {}

    def start(self, messages: list[Message]) -> str:
        """Return what the model is to see beside the first question."""
        try:
            self.row = self.toolbox.offer({"prompt": messages}, {})
            self.sessions = self.toolbox.open(self.row, self.toolbox.begin(self.row))
        except RowError as error:
            raise InputError(f"The tools cannot start without a row of data: {error}.") from None
        for session in self.sessions.values():
            self.cleanup.callback(session.close)
        return "\n\n".join(filter(None, (session.observe() for session in self.sessions.values())))

    def run(self, call: ToolCall | str) -> ToolResult:
        result = self.toolbox.call(call, self.row, self.sessions)
        asked = "" if isinstance(call, str) else f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"
        print(f"[{asked} -> {result.text}]", flush=True)
        return result


class _Chat:
    def __init__(self, folder: Path, thinking: bool, max_new_tokens: int, temperature: float) -> None:
        self.model, self.renderer, self.positions = load_model(folder), Renderer(folder), context_length(folder)
        self.thinking, self.max_new_tokens, self.temperature = thinking, max_new_tokens, temperature

    def answer(self, messages: list[Message], tools: _Tools | None) -> None:
        """Add the model's turns and its tools' results to the messages, until it calls no more tools."""
        schemas = tools.row.get("tools") if tools else None
        ids = self.renderer.prompt(messages, schemas, self.thinking)
        for _ in range(MAX_TURNS):
            reply, generated = self._reply(ids)
            messages.append({"role": "assistant", "content": reply.answer})
            if not (tools and reply.stopped and (calls := read_calls(reply.answer, schemas))):
                return
            results = [tools.run(call) for call in calls]
            messages += [{"role": "tool", "content": result.text} for result in results]
            if any(result.done for result in results):
                print("(the environment has ended its episode)", file=sys.stderr)
                return
            ids = ids + generated + self.renderer.after_calls([result.text for result in results], self.thinking)
        print(f"(stopped after {MAX_TURNS} turns with tool calls)", file=sys.stderr)

    def _reply(self, ids: list[int]) -> tuple[Reply, list[int]]:
        room = min(self.max_new_tokens, self.positions - len(ids)) if self.positions else self.max_new_tokens
        if room < 1:
            raise InputError(f"The conversation takes {len(ids)} tokens, and the model's context is {self.positions}.")
        generated = generate(self.model, [ids], self.renderer.stop_ids, room, self.temperature)[0]
        print((reply := self.renderer.reply(ids, generated)).text, flush=True)
        if not reply.stopped:
            print(f"(cut off after {room} tokens)", file=sys.stderr)
        return reply, generated


def chat(folder: str, prompt: str | None, system: str | None, tools: Sequence[dict[str, Any]] = (), **how: Any) -> None:
    logging.set_verbosity_error()
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    with ExitStack() as cleanup:
        if tools:
            Renderer(Path(folder)).check_tool_use()
        offered = _Tools([TOOL_KINDS[tool["kind"]](**tool) for tool in tools], cleanup) if tools else None
        model = _Chat(Path(folder), **how)
        try:
            for question in _questions() if prompt is None else [prompt]:
                messages.append({"role": "user", "content": question})
                if offered and not offered.row and (seen := offered.start(list(messages))):
                    messages[-1] = {"role": "user", "content": f"{question}\n\n{seen}"}
                model.answer(messages, offered)
        except SessionError as error:
            raise StepError(f"A tool has failed: {error}") from None
