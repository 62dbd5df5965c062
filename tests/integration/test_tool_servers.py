"""Tools from real MCP and OpenEnv servers, and evaluating with several samples."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from posttrain.utils.errors import InputError
from support.commands import wait_for
from support.episodes import call, offered, play_rows, results, toolbox_of
from support.files import ROOT, read_rows, write_rows

OPENENV = ROOT / ".tools/openenv/bin"
TIME_SERVER = {"kind": "mcp", "command": [sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"]}
MCP_SERVER = '''
import os, sys, time
from mcp.server import MCPServer
server, count = MCPServer("counter"), [0]

@server.tool()
def add(amount: int) -> int:
    """Add to the counter."""
    if amount < 0:
        os._exit(1)
    time.sleep(30 * (amount == 0))
    count[0] += amount
    return count[0]

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''
OPENENV_SERVER = """
import random
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Guess(Action):
    number: int

class Hint(Observation):
    text: str

class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def reset(self, seed=None, most=9, **_):
        self.secret = random.Random(seed).randint(0, most)
        return Hint(text=f"It is {self.secret}.")

    def step(self, action, **_):
        right = action.number == self.secret
        return Hint(text="No.", reward=1 if right else -0.25, done=right)

app = create_app(Game, Guess, Hint, max_concurrent_envs=2)
"""


@contextmanager
def serving(*command, cwd):
    """Start a server on a free port of this machine, which is its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def answers():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([*command, str(port)], cwd=cwd) as server:
        try:
            wait_for(answers, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def openenv_server(app, folder):
    return serving(OPENENV / "python", "-m", "uvicorn", app, "--host", "127.0.0.1", "--port", cwd=folder)


def play(renderer, tool, *scripts, **columns):
    toolbox = toolbox_of(tool)
    return play_rows(renderer, toolbox, len(scripts) * [offered(toolbox, **columns)], scripts)


def test_a_published_mcp_server(renderer):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    script = [call("convert_time", time="12:00", **zones), call("convert_time", time="noon", **zones), "21"]
    (episode,) = play(renderer, TIME_SERVER | {"only": ["convert_time"]}, script)
    right, wrong = results(renderer, episode)
    assert "T21:00:00+09:00" in right and "time format" in wrong and (episode.calls, episode.failed_calls) == (2, 1)


def test_each_episode_has_its_own_mcp_server_and_one_that_dies_loses_only_that(renderer, tmp_path):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    tool = {"kind": "mcp", "command": [sys.executable, str(tmp_path / "server.py")], "timeout": 4}
    twice, slow = [call("add", amount=2), call("add", amount=3), ""], [call("add", amount=0), ""]
    one, other, dead, late = play(renderer, tool, twice, twice, [call("add", amount=-1)], slow)
    assert results(renderer, one) == results(renderer, other) == ["2", "5"] and "MCP server failed" in dead.lost
    assert results(renderer, late) == ["Error: the tool took over 4 s."] and not late.lost
    with serving(sys.executable, "server.py", cwd=tmp_path) as url:
        (episode,) = play(renderer, {"kind": "mcp", "url": f"{url}/mcp"}, twice)
        assert results(renderer, episode) == ["2", "5"]
        with pytest.raises(InputError, match="no tool ad"):
            toolbox_of({"kind": "mcp", "url": f"{url}/mcp", "only": ["ad"]})
    with pytest.raises(InputError, match="cannot be listed"):
        toolbox_of({"kind": "mcp", "url": f"{url}/mcp"})


def test_the_environment_that_openenv_ships(renderer, tmp_path):
    """It pays a tenth for each character, and serves one episode at a time."""
    subprocess.run([OPENENV / "openenv", "init", "demo"], cwd=tmp_path, env={"PATH": ""}, check=True)
    with openenv_server("demo.server.app:app", tmp_path) as url:
        scripts = [call("step", message="abc"), call("step", message="de"), ""], [call("step", wrong="x"), ""]
        paid, wrong = play(renderer, {"kind": "openenv", "url": url}, *scripts)
    assert paid.reply.earned == pytest.approx(0.5) and "abc" in results(renderer, paid)[0]
    assert (wrong.reply.earned, wrong.failed_calls) == (0, 1)


def test_an_openenv_episode_sees_its_start_and_ends_when_it_is_done(renderer, warm):
    (warm.folder / "game.py").write_text(OPENENV_SERVER)
    with openenv_server("game:app", warm.folder) as url:
        tool, right, wrong = {"kind": "openenv", "url": url}, call("step", number=0), call("step", number=1)
        episodes = play(renderer, tool, [right], [wrong, right], [wrong, ""], reset={"most": 0})
        assert [(each.reply.earned, each.reply.stopped) for each in episodes] == [
            (1, True),
            (0.75, True),
            (-0.25, True),
        ]
        assert "Add 2+3\n\nIt is 0.<|im_end|>" in renderer.encoder.decode(episodes[0].sequence.ids)

        stage = {"tools": [tool], "rewards": ["environment"], "max_length": 2048}
        warm.run("sft=null", "dpo=null", f"grpo={json.dumps(stage)}", "gates.tolerance=1")
    line = read_rows(warm.run_folder / "grpo/metrics.jsonl")[-1]
    assert line["lost_episodes"] == 0 < line["tool_seconds"] <= line["slowest_seconds"]


def test_a_task_s_score_is_the_mean_or_pass_at_k_of_its_samples(trained):
    write_rows(trained.folder / "few.jsonl", [{"question": f"Tell me about the number {n}"} for n in range(4)])
    task = {"data": "few.jsonl", "reward": "odd.py", "samples": 6, "max_new_tokens": 3, "shots": 0}
    sets = [f"eval.tasks.mean={json.dumps(task)}", f"eval.tasks.any={json.dumps(task | {'pass_at': 2})}"]
    trained.run("dpo=null", "grpo=null", "gates.tolerance=1", *sets)
    scores = trained.stored("sft/eval.json")["scores"]
    mean, any_of_two = (scores[name]["items"] for name in ("mean", "any"))
    assert len(mean) == 4 and any(0 < item["score"] < 1 for item in mean)
    for one, two in zip(mean, any_of_two, strict=True):
        failed = one["scores"].count(0)
        assert one["scores"] == two["scores"] and one["score"] == pytest.approx(1 - failed / 6)
        assert two["score"] == pytest.approx(1 - failed * (failed - 1) / 30)
