"""Each episode goes at its own pace, and can keep state that no pickle could hold."""

import threading
from concurrent.futures import CancelledError

import pytest
import torch

from posttrain.inference.noise import Noise
from posttrain.inference.rollout import Rollout, Sampling, Seeds
from posttrain.tools.turns import TurnQueue
from posttrain.utils.errors import PausedError, RowError
from support.episodes import call, offered, play_rows, results, toolbox_of
from support.training import make_job, make_trainer

OWN = '''
import os, pathlib, random, sqlite3, time

def meet(folder: str, wait_for: str = "", leave: str = "") -> str:
    """Leave a note, or wait for one."""
    if leave:
        pathlib.Path(folder, leave).touch()
    while not pathlib.Path(folder, wait_for).exists():
        time.sleep(0.01)
    return "met"

class Table:
    def __init__(self, folder):
        self.db, self.folder, self.drawn = sqlite3.connect(":memory:"), folder, random.random()

    def ask(self, query: str) -> str:
        """Run SQL."""
        if query == "die":
            os._exit(1)
        time.sleep(99 * (query == "hang"))
        return str(self.drawn if query == "draw" else self.db.execute(query).fetchall())

    def reward(self):
        return len(self.db.execute("select * from sqlite_master").fetchall())

    def close(self):
        pathlib.Path(self.folder, f"closed-{os.getpid()}").touch()
'''


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda name, **settings: toolbox_of({"path": f"{tmp_path}/own.py:{name}", "timeout": 60, **settings})


def test_an_episode_takes_further_turns_while_another_waits_for_its_tool(renderer, own, tmp_path):
    toolbox, folder = own("meet"), str(tmp_path)
    slow = [call("meet", folder=folder, wait_for="third"), "Done"]
    quick = [*(call("meet", folder=folder, leave=note) for note in ("first", "second", "third")), "Done"]
    episodes = play_rows(renderer, toolbox, 2 * [offered(toolbox)], [slow, quick])
    assert [results(renderer, each) for each in episodes] == [["met"], 3 * ["met"]]
    assert episodes[0].seconds["tool"] > 0


def test_a_live_class_keeps_its_connection_and_is_closed(renderer, own, tmp_path):
    toolbox = own("Table", live=True)
    row, create = offered(toolbox, folder=str(tmp_path)), call("ask", query="create table t(x)")
    assert [schema["name"] for schema in row["tools"]] == ["ask"]
    scripts = [[call("ask", query="draw"), create, ""], [call("ask", query="draw"), ""], [call("ask", query="die")]]
    made, idle, died = play_rows(renderer, toolbox, 3 * [row], scripts)
    assert (made.reply.earned, idle.reply.earned) == (1, 0)
    assert results(renderer, made)[0] == results(renderer, idle)[0]
    assert "died" in died.lost and died.reply.earned == died.lost
    assert len(list(tmp_path.glob("closed-*"))) == 3  # One is of the check that the row can start.


def test_a_live_call_that_takes_too_long_ends_its_episode_without_a_reward(renderer, own, tmp_path):
    toolbox, script = (
        own("Table", live=True, timeout=4),
        [call("ask", query="create table t(x)"), call("ask", query="hang")],
    )
    (episode,) = play_rows(renderer, toolbox, [offered(toolbox, folder=str(tmp_path))], [script])
    assert (episode.reply.earned, episode.reply.stopped, episode.lost) == (0, True, None)


def test_a_lost_episode_is_masked_and_counted_whatever_the_rewards(renderer, own, tmp_path, base):
    tool = {"path": f"{tmp_path}/own.py:Table", "live": True}
    job = make_job(
        tmp_path, base, [{"prompt": "Add 2+3", "answer": "5"}], "grpo", group_size=3, tools=[tool], rewards=["math"]
    )
    toolbox, experience = own("Table", live=True), make_trainer(job, base).algorithm.experience
    rows = 3 * [offered(toolbox, folder=str(tmp_path))]
    episodes = play_rows(renderer, toolbox, rows, [["5"], ["6"], [call("ask", query="die")]])
    batch = experience.make_batch(experience.score([0], [episodes]))
    assert (batch.metrics["reward"], batch.metrics["lost_episodes"], len(batch.policy.samples)) == (0.5, 1, 2)


def test_a_class_that_must_be_live_is_told_so(own, tmp_path):
    with pytest.raises(RowError, match="live: true"):
        offered(own("Table"), folder=str(tmp_path))


def test_a_turn_s_random_numbers_do_not_depend_on_its_batch():
    sampling = Sampling([0], 4, 1, seeds=Seeds(7, (0, 1, 2), (3,)))

    def drawn(episodes, turns):
        return Noise(sampling.for_turns(episodes, turns), len(episodes), 5, torch.device("cpu")).draw()

    together = drawn([0, 1, 2], [3, 0, 1])
    assert torch.equal(together[2:], drawn([2], [1])) and not torch.equal(together[2:], drawn([2], [2]))


def test_a_server_gets_each_turn_without_waiting_for_the_others():
    both, routes = threading.Barrier(2, timeout=60), []

    def sample(prompts, sampling):
        routes.append(sampling.route)
        both.wait()
        return [Rollout([1], [0.0])]

    queue = TurnQueue(sample, Sampling([0], 4, 1), 2, remote=True, in_step=False)
    for number in range(2):
        threading.Thread(target=lambda n=number: (queue.take_turn(n, 0, [1], 0), queue.end_episode())).start()
    queue.serve(lambda: None)
    assert len(routes) == 2 and len(set(routes)) == 1


def test_a_pause_while_tools_run_ends_the_episodes():
    def pause():
        raise PausedError("The time is up.")

    queue = TurnQueue(None, Sampling([0], 4, 1), 1, remote=False, in_step=False)
    with pytest.raises(PausedError):
        queue.serve(pause)
    with pytest.raises(CancelledError):
        queue.take_turn(0, 1, [1], 0)
