"""`posttrain serve` in a process of its own, and a model that reasons and calls a tool."""

import signal
import subprocess
from contextlib import contextmanager

from openai import DefaultHttpxClient, OpenAI

from posttrain.tools.builtin import calculator
from posttrain.tools.signatures import ToolSignature
from support.commands import COMMAND
from support.files import write_rows
from support.messages import user
from support.project import SFT_ONLY

TOOL = {"type": "function", "function": ToolSignature("calculator", calculator).schema()}
SUM, GREETING = "What is 17 + 25?", "Say hello."
CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "17 + 25"}}}


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def train_assistant(project, worker):
    """Teach the project's model a few conversations by heart. Its GRPO stage, which names the tool, is not run."""
    result = {"role": "tool", "content": "42"}
    thought = [said("", reasoning_content="I add.", tool_calls=[CALL]), result, said("42", reasoning_content="Done.")]
    rows = [
        {"messages": [user(GREETING), said("Hello, wörld. Bye.")]},
        {"messages": [user(GREETING), said("Hello again.", reasoning_content="A greeting.")]},
        {"messages": [user(SUM), said("Let me see.", tool_calls=[CALL]), result, said("It is 42.")], "tools": [TOOL]},
        {"messages": [user(SUM), *thought], "tools": [TOOL]},
    ]
    write_rows(project.folder / "sft.jsonl", rows)
    stage = "sft={steps: 60, learning_rate: 5e-3, validation: 0, max_repeats: 100}"
    sets = [stage, "gates.tolerance=1", "eval.tasks.copy.tools=[calculator]", "eval.tasks.copy.limit=2"]
    return project.run_on(worker, *SFT_ONLY, *sets)


@contextmanager
def serving(*words, **options):
    """Yield a client that is set up by the lines which the command prints for a shell."""
    command = [*COMMAND, "serve", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            exports = (line for line in server.stdout if line.startswith("export OPENAI"))
            script = f'{next(exports)}{next(exports)}printf "%s\\n" "$OPENAI_BASE_URL" "$OPENAI_API_KEY"'
            url, key = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
            with DefaultHttpxClient(trust_env=False) as http:
                yield OpenAI(base_url=url, api_key=key, http_client=http, max_retries=0)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate(timeout=120)
