"""`python -m posttrain.steps COMMAND` is how the host runs anything that needs the training libraries.

A new host calls old images, so the commands' names and arguments cannot change.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from posttrain.redaction.streams import STDERR, STDOUT, filter_command, filter_logs
from posttrain.store.kinds import STEP_KINDS
from posttrain.utils.errors import PosttrainError
from posttrain.utils.imports import resolve_heavy
from posttrain.worker.nodes import dump_stacks_on_request


@dataclass(frozen=True)
class StepsCommand:
    function: str
    takes: Literal["request", "words", "table and words"] = "request"
    """A request is a JSON object of keyword arguments. It is the first argument, or else comes on stdin."""
    setup: Callable[[], None] = lambda: None
    """This runs before the function's slow imports."""


def _filter_job() -> None:
    filter_logs(STDERR)
    filter_logs(STDOUT)


# A rank writes to its parent's filter of secrets, and the host makes its own message of what `check` and `plan` say.
COMMANDS = {
    "serve": StepsCommand("posttrain.worker.runner:serve", "table and words", lambda: filter_logs(STDERR)),
    "job": StepsCommand("posttrain.worker.supervisor:run_segment", "table and words", _filter_job),
    "rank": StepsCommand("posttrain.worker.ranks:run_rank", "words", dump_stacks_on_request),
    "check": StepsCommand("posttrain.steps.check:check"),
    "plan": StepsCommand("posttrain.steps.check:plan"),
    "chat": StepsCommand("posttrain.steps.chat:chat", setup=filter_command),
    "serve-model": StepsCommand("posttrain.steps.serve:serve_model", setup=filter_command),
    "gguf": StepsCommand("posttrain.steps.gguf:convert"),
    "vectors": StepsCommand("posttrain.steps.vectors:write_vectors", setup=filter_command),
    "data": StepsCommand("posttrain.steps.data_commands:show_data", setup=filter_command),
    "score-tasks": StepsCommand("posttrain.steps.sandboxes:check_tasks", setup=filter_command),
    "score": StepsCommand("posttrain.steps.data_commands:score", setup=filter_command),
}


def main(command: StepsCommand, words: list[str]) -> int | None:
    command.setup()
    # The libraries read these as they load, so the function is imported afterwards.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    function: Callable[..., int | None] = resolve_heavy(command.function)
    if command.takes == "request":
        return function(**json.loads(words[0] if words else sys.stdin.read()))
    return function(*words) if command.takes == "words" else function(STEP_KINDS, *words)


if __name__ == "__main__":
    chosen = COMMANDS[sys.argv[1]]
    try:
        sys.exit(main(chosen, sys.argv[2:]))
    except PosttrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.status)
    except BrokenPipeError:
        if chosen.setup is not filter_command:
            raise
        os._exit(0)  # A command that prints to the user may lose its reader early, as with `| head`.
    except KeyboardInterrupt:
        sys.exit(130)
