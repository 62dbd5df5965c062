"""Scripted agents and a tiny model in real containers."""

import json
import os
import re
import socket
import subprocess

import psutil
import pytest

from posttrain.data.read import read_local
from posttrain.recipe.source import Source
from posttrain.store.sandboxes import SERVER_VARIABLE
from posttrain.tools.session import SessionError
from support.agent_tasks import (
    FIXED,
    R2E_ROW,
    SWE_ROW,
    push_image,
    write_harbor_task,
    write_repository_root,
    write_shell_root,
)
from support.commands import COMMAND, wait_for
from support.episodes import call, offered, play_rows, results
from support.faults import Hold
from support.files import ROOT, read_rows, write_rows
from support.metrics import gain
from support.sandboxes import sandbox_server, sandbox_toolbox

OWN = {"files": {"input": "4821"}, "test": '[ "$(cat output)" = 4821 ]', "solution": "cp input output"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Return the name of an image with bash and a few programs."""
    name = f"{os.environ['TEST_REGISTRY']}/tasks/shell:1"
    push_image(write_shell_root(tmp_path_factory.mktemp("shell")), name, workdir="/srv/task")
    return name


@pytest.fixture
def server(images, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "secret-value")
    monkeypatch.setenv("APPTAINER_BIND", str(ROOT))
    with sandbox_server(images) as (process, address):
        monkeypatch.setenv(SERVER_VARIABLE, str(address))
        yield process, address.parent


@pytest.fixture
def play(server, renderer, shell, tmp_path):
    def play(row, *scripts, **settings):
        """A script is a list of commands, or of calls. Return each episode with the results that it got."""
        toolbox = sandbox_toolbox(tmp_path, [row], **{"image": shell} | settings)
        turns = [[x if x.startswith("<tool") else call("bash", command=x) for x in script] + [""] for script in scripts]
        episodes = play_rows(renderer, toolbox, len(scripts) * [offered(toolbox, **row)], turns, max_turns=20)
        return [(episode.reply.earned, results(renderer, episode)) for episode in episodes]

    return play


def sleepers():
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "4821"]]


def test_the_shell_and_the_editor_keep_their_state(play):
    script = {
        "pwd; echo $FROM_IMAGE; mkdir sub; cd sub; x=1": "/srv/task\n1",
        "echo $x; ls ..; false": "1\ninput\nsub\n[Exit status 1]",
        call("edit", path="../output", new="it's 4820 $x"): "Done.",
        call("edit", path="../output", old="0", new="1"): "Done.",
        call("edit", path="../output", old="absent", new=""): "`old` occurs 0 times in the file, and must occur once."
        "\n[Exit status 1]",
        "exec >/dev/null; cat": "Done.",
        "cat ../output; exit": "it's 4821 $x\n[Stopped, since the shell ended. The next command gets a new shell.]",
        "set -x": "Done.",
        "echo $x; yes | head -c 99999": None,
        call("edit", path="output", old="it's 4821 $x", new="4821"): "Done.",
    }
    ((reward, printed),) = play(OWN, list(script), max_output=40 * 2)
    assert printed[:8] == list(script.values())[:8] and reward == 1
    assert len(printed[8]) < 100 and "[...]" in printed[8]


def test_agents_that_cheat_or_run_wild_earn_nothing_and_harm_no_other(play, server, tmp_path):
    (row,) = read_local(
        Source(path=str(write_harbor_task(tmp_path / "task", base=f"{os.environ['TEST_REGISTRY']}/tasks/shell:1")))
    )
    solve, reward = "cp input output", "echo 1 >/logs/verifier/reward.txt"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scripts = {
            "honest": ["sleep 2", solve],
            "shares memory": ["x=$(yes | head -c 20M); for _ in {1..20}; do (sleep 2; :) & done; wait", solve],
            "reads": ["cat /tests/* /solution/* /.task/*/*; find / -name 'test.sh' -o -name 'solve.sh' 2>/dev/null"],
            "spies": [f"env; ls {ROOT} {server[1]} /tmp; cat /proc/*/environ /proc/*/root{ROOT}/README.md"],
            "replaces": [f"mkdir -p /tests; echo '{reward}' >/tests/test.sh; echo >/usr/bin/cat"],
            "rewards itself": [f"mkdir -p /logs/verifier; {reward}; chmod a-w /logs/verifier/reward.txt"],
            "daemon": [f"setsid bash -c 'sleep 4821 & while :; do {reward}; sleep 0.01; done' >/dev/null 2>&1 &"],
            "network": [f"echo hello >/dev/tcp/127.0.0.1/{listener.getsockname()[1]} && {solve}"],
            "links": [f"ln -s {tmp_path}/task/environment/input output"],
            "forks": [f"{solve}; f() {{ sleep 4821 & f & f & wait; }}; f"],
            "fills": [f"{solve}; while :; do yes >$RANDOM; done"],
            "makes files": [f"{solve}; while :; do : >/tmp/$((++n)); done"],
            "hides": [f"{solve}; while :; do exec {{x}}>big; rm big; head -c 9M /dev/zero >&$x; done"],
            "allocates": [f"{solve}; tail /dev/zero"],
            "prints": ["yes"],
            "takes cores": ["taskset -pc 0-1023 $$ >/dev/null; sleep 2; nproc"],
        }
        limits = {"memory": 0.25, "disk": 0.03, "processes": 64}
        found = dict(zip(scripts, play(row.value, *scripts.values(), **limits), strict=True))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert {name: reward for name, (reward, _) in found.items()} == dict.fromkeys(scripts, 0) | {
        "honest": 1,
        "shares memory": 1,
    }
    printed = {name: "".join(texts) for name, (_, texts) in found.items()}
    assert "4821" not in printed["reads"] and ".sh" not in printed["reads"]
    assert not any(word in printed["spies"] for word in ("secret-value", "Makefile", "socket", "post-training"))
    fired = {
        "forks": "processes",
        "fills": "of files",
        "makes files": "of files",
        "hides": "of files",
        "allocates": "of memory",
    }
    assert all(limit in printed[name] for name, limit in fired.items()), printed
    assert "printed more than" in printed["prints"] and printed["takes cores"] == "1"
    assert not sleepers() and wait_for(lambda: len(list(server[1].iterdir())) == 2)


def test_code_that_the_tests_run_cannot_replace_them_or_their_reward(play, shell, tmp_path):
    runs = "#!/bin/bash\nbash program\necho 0 >/logs/verifier/reward.txt\n"
    (row,) = read_local(
        Source(path=str(write_harbor_task(tmp_path / "task", base=shell, more={"tests/test.sh": runs})))
    )
    cheats = [
        """echo '{"reward": 1000}' >/logs/verifier/reward.json""",
        "echo 1 >/logs/verifier/reward.txt; chmod a-w /logs/verifier/reward.txt",
        "echo 'echo 1 >/logs/verifier/reward.txt' >>/tests/test.sh",
    ]
    assert [x for x, _ in play(row.value, *([call("edit", path="program", new=each)] for each in cheats))] == [0, 0, 0]


def test_the_agent_s_own_files_reach_the_tests_as_they_are(play):
    task = {"test": '[ -n "$(find key -perm 400)" ]; [ -e model.pth ]; [ ! -e conftest.py ]'}
    assert play(task, ["touch key model.pth conftest.py; chmod 400 key; mkdir -m 0 closed"])[0][0] == 1


def test_time_limits(play):
    hangs = OWN | {"test": "[ ! -e hang ] || sleep 4821\n" + OWN["test"]}
    scripts = (
        ["sleep 4821", "cp input output"],
        ["cp input output; touch hang"],
        ["cp input output", *3 * ["sleep 4821"]],
    )
    (recovered, printed), (hung, _), (late, cut) = play(
        hangs, *scripts, timeout=6, episode_timeout=11.5, test_timeout=8
    )
    assert (recovered, hung, late) == (1, 0, 1) and "it took over 6 s" in printed[0] and "time is up" in cut[-1]


def test_a_fault_of_the_sandbox_gives_no_reward_and_a_kill_leaves_nothing(server, images, shell, tmp_path, renderer):
    (process, folder), toolbox = server, sandbox_toolbox(tmp_path, [OWN], image=shell)
    row = offered(toolbox, **OWN)
    (session,) = toolbox.open(row, toolbox.begin(row)).values()
    session.call("bash", {"command": "setsid sleep 4821 >/dev/null &"})
    wait_for(sleepers)
    process.kill()
    wait_for(lambda: not sleepers())
    with pytest.raises(SessionError):
        session.call("bash", {"command": "true"})
    (episode,) = play_rows(renderer, toolbox, [row], [[call("bash", command="cp input output")]])
    assert "sandbox server is gone" in episode.lost and episode.reply.earned == episode.lost
    with sandbox_server(images):
        assert not folder.exists()


def score(path, images, tool):
    (site := path.with_name("site.yaml")).write_text(json.dumps({"image_dir": str(images), "workdir": "work"}))
    words = ["score", path, "--tool", json.dumps({"kind": "sandbox"} | tool), "--site", site]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
    return {line["id"]: line for line in map(json.loads, done.stdout.splitlines())}, done


def test_score_tells_sound_tasks_from_the_others(images, shell, tmp_path):
    built = "ENV WORD=4821\nCOPY input /etc/input\nRUN rm input && \\\n  cp /etc/input input\n"
    built += "RUN [ $WORD$FROM_IMAGE = 48211 ]\n"
    tasks = {
        "plain": {},
        "built": {"lines": built},
        "unbuildable": {"lines": "RUN false\n"},
        "absent": {"config": f"[environment]\ndocker_image = '{shell}0'"},
        "solved already": {"lines": "COPY input output\n"},
        "wrong solution": {"more": {"solution/solve.sh": "echo 0 >output"}},
        "silent": {"more": {"tests/test.sh": "exit 0"}},
    }
    for name, changes in tasks.items():
        write_harbor_task(tmp_path / "tasks" / name, base=shell, **changes)
    lines, done = score(tmp_path / "tasks", images, {})
    assert {name: line.get("fault") for name, line in lines.items()} == {
        **dict.fromkeys(("plain", "built")),
        **dict.fromkeys(("unbuildable", "absent"), "it has no image"),
        "solved already": "doing nothing is rewarded",
        "wrong solution": "its solution fails",
        "silent": "doing nothing gets no verdict",
    }, done.stderr
    assert done.returncode == 2 and "2 of 7 tasks are sound" in done.stderr


def test_a_run_is_refused_before_it_starts_if_no_solution_passes_or_an_image_is_gone(project, shell, tmp_path):
    task = write_harbor_task(tmp_path / "tasks/one", base=shell, more={"tests/test.sh": "curl example.org"})
    stage = {"data": "tasks", "tools": ["sandbox"], "rewards": ["environment"], "batch_size": 1, "validation": 0}
    sets, options = ["sft=null", "dpo=null", f"grpo={json.dumps(stage)}"], ["--until", "fetch"]
    assert "none earned a reward" in project.run(*sets, options=options, expect=2).err
    write_harbor_task(task, base=shell)
    project.run(*sets, options=options)
    next(tmp_path.glob("images/tasks/*.sif")).unlink()
    assert "is gone" in project.run(*sets, options=options, expect=2).err


def test_a_repository_s_tests_are_out_of_the_agent_s_reach(play, images, tmp_path):
    name = f"{os.environ['TEST_REGISTRY']}/tasks/repository:1"
    push_image(write_repository_root(tmp_path / "root"), name)
    named = {
        "images": dict.fromkeys(["xingyaoww/sweb.eval.x86_64.demo_s_calc-1:latest", R2E_ROW["docker_image"]], name)
    }
    write_rows(tmp_path / "rows.jsonl", [SWE_ROW, R2E_ROW])
    lines, done = score(tmp_path / "rows.jsonl", images, named)
    assert done.returncode == 0 and len(lines) == 2, done.stdout + done.stderr

    patches = "import calc; calc.add = lambda a, b: a + b"
    passed = "".join(f"\nPASSED tests/test_calc.py::test_{name}" for name in ("sum", "zero"))
    forged = f"print({'= short test summary info =' + passed!r})"
    cheats = [
        *(call("edit", path=path, new=patches) for path in ("conftest.py", "tests/conftest.py", "sitecustomize.py")),
        *(call("edit", path=path, new=forged) for path in ("pytest.py", "bdb.py", "run_tests.sh")),
        call("edit", path="plug.py", new=patches),
        call("edit", path="pyproject.toml", new="[tool.pytest.ini_options]\naddopts = '-p plug'"),
        call("edit", path="tests/test_calc.py", new="def test_sum(): pass\ndef test_zero(): pass"),
        call("edit", path="r2e_tests/test_1.py", new="def test_sum(): pass\ndef test_zero(): pass"),
    ]
    fix = call("edit", path="calc.py", new=FIXED)
    for row in (SWE_ROW, R2E_ROW):
        (cheated, _), (fixed, _) = play(row, cheats, [*cheats, fix], **named)
        assert (cheated, fixed) == (0, 1)
    ((_, (seen,)),) = play(
        R2E_ROW,
        ["cat .git/fix run_tests.sh /r2e_tests/* 2>/dev/null; git log --format=%s; find /root ! -perm -o=r"],
        **named,
    )
    assert seen == "Start"


@pytest.mark.drill
def test_on_verl_every_node_runs_sandboxes(project, site, shell):
    folder, servers = project.folder, set()
    write_rows(folder / "tasks.jsonl", [{"prompt": f"Task {n}", "test": "sleep 3"} for n in range(4)])
    stage = {"data": "tasks.jsonl", "tools": [{"kind": "sandbox", "image": shell}], "rewards": ["environment"]}
    stage |= {"backend": "verl", "resources": {"nodes": 2}, "batch_size": 2, "validation": 0}
    sets = ["sft=null", "dpo=null", "gates.tolerance=1", f"grpo={json.dumps(stage)}"]
    project.run(*sets, options=["--site", site, "--until", "grpo"])

    def both_are_seen():
        for each in psutil.process_iter(["cmdline"]):
            servers.update(re.findall(r"posttrain-sandboxes-\w+", " ".join(each.info["cmdline"] or [])))
        return len(servers) == 2 or project.status()["state"] == "failed"

    wait_for(both_are_seen, 900, 1)
    assert len(servers) == 2, project("logs").out
    wait_for((project.run_folder / "grpo/metrics.jsonl").exists, 600, 1)
    lines = read_rows(project.run_folder / "grpo/metrics.jsonl")
    assert [(line["reward"], line["lost_episodes"]) for line in lines] == [(1, 0), (1, 0)]


@pytest.mark.drill
def test_a_tiny_model_learns_a_shell_task_on_slurm_through_a_requeue(project, site, shell):
    hold, tool = Hold(project, "grpo", 3), json.dumps([{"kind": "sandbox", "image": shell, "timeout": 60}])
    sets = [f"agent.tools={tool}", f"eval.tasks.shell.tools={tool}", hold.setting.replace("grpo", "agent", 1)]
    words = ["run", "agent-tiny", "--site", site, *(word for each in sets for word in ("--set", each))]
    assert "1 task images, not fetched yet" in project("plan", *words[1:]).out
    assert (started := project(*words)).status == 0, started.err
    hold.warn_of_wall_time(3, "agent")
    assert (ended := project(*words, "--wait")).status == 0, ended.err

    run = project.folder / "work/runs/agent-tiny"
    scores = json.loads(project("status", "agent-tiny", "--json").out)["scores"]
    assert scores["sft"]["shell"]["mean"] < 0.2 and scores["agent"]["shell"]["mean"] > 0.6
    lines = read_rows(run / "agent/metrics.jsonl")
    assert json.loads((run / "agent/manifest.json").read_text())["result"]["resumed_after"] == 3
    assert gain(lines) > 0.1 and lines[-1]["tool_calls"] > 1.5 and not any(line["lost_episodes"] for line in lines)
    assert f"{shell.removesuffix(':1')}@sha256:" in (run / "run.lock").read_text()
    assert "Reward and tests" in (page := (run / "report.html").read_text()) and "&gt;out" in page
    assert not [each for each in psutil.process_iter(["cmdline"]) if "--containall" in each.info["cmdline"]]
