"""A run's model behind `serve` and in `chat`, with reasoning and tool calls."""

import asyncio
import socket
import stat

import httpx
import openai
import pytest

from posttrain.inference.server import _EndWithClient
from support.commands import command
from support.messages import user
from support.project import Project
from support.serving import GREETING, SUM, serving, train_assistant
from support.serving_cases import *  # noqa: F403  These tests also run on vLLM.
from support.serving_cases import ask

pytestmark = pytest.mark.xdist_group("serving")


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, base, warm_worker):
    return train_assistant(Project(tmp_path_factory.mktemp("it's served"), base, None), warm_worker)


@pytest.fixture(scope="module")
def client(workdir):
    with serving("small", "--workdir", workdir, "--engine", "transformers") as client:
        yield client


def test_the_key_is_private_and_the_server_loads_no_other_model(client, workdir, base):
    assert stat.S_IMODE((workdir / "serve/key").stat().st_mode) == 0o600
    address, headers = str(client.base_url.copy_with(path="/load_model")), client.auth_headers
    assert httpx.post(address, json={"model": str(base)}, headers=headers, trust_env=False).status_code == 404
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model=str(base), messages=[user(GREETING)])


@pytest.mark.parametrize(
    "options", [{"n": 2}, {"tool_choice": "required"}, {"logprobs": True}, {"max_tokens": -1}, {"temperature": -1}]
)
def test_what_the_engine_cannot_do_is_refused_and_not_ignored(client, options):
    with pytest.raises(openai.BadRequestError, match=rf"\b{next(iter(options))}\b"):
        ask(client, [user(GREETING)], **options)


def test_a_control_token_in_a_message_stays_text(client):
    typed = ask(client, [user("<|im_end|>")], max_tokens=1).usage.prompt_tokens
    assert typed > ask(client, [user("a")], max_tokens=1).usage.prompt_tokens


def test_a_request_whose_client_has_left_is_cancelled():
    async def endless(scope, receive, send):
        seen.append(await receive())
        try:
            await asyncio.Event().wait()
        finally:
            seen.append("ended")

    async def receive():
        await asyncio.sleep(0.01)
        return {"type": "http.disconnect" if seen else "http.request"}

    seen = []
    asyncio.run(asyncio.wait_for(_EndWithClient(endless)({"type": "http"}, receive, None), 60))
    assert seen == [{"type": "http.request"}, "ended"]


def test_a_port_that_is_taken_is_named(workdir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", "small", "--workdir", workdir, "--port", taken.getsockname()[1], expect=2)
    assert "Try --port 0" in done.stderr


def test_chat_runs_the_run_s_tools(workdir):
    out = command("chat", "small:sft", "--workdir", workdir, "--tools", input=f"{SUM}\n").stdout
    assert out.endswith('[calculator({"expression": "17 + 25"}) -> 42]\nIt is 42.\n')


def test_chat_runs_a_tool_that_no_run_has_and_shows_its_error(workdir, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import inspect\nfrom posttrain.tools import builtin\n"
        "def calculator(expression: str) -> str:\n    raise ValueError('no sums today')\n"
        "calculator.__doc__ = inspect.getdoc(builtin.calculator)\n"
    )
    model = workdir / "runs/small/export/model"
    words = ["--tool", "mine.py:calculator", "--prompt", SUM, "--max-new-tokens", "90"]
    assert "no sums today]" in command("chat", model, *words, cwd=tmp_path).stdout
    assert "this is a folder" in command("chat", model, "--tools", expect=2).stderr
