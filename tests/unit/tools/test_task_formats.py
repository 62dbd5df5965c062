"""Reading agents' tasks and their tests' verdicts. `tests/system/test_sandboxes.py` runs them."""

import json

import pytest

from posttrain.data import toy
from posttrain.data.harbor import pack
from posttrain.data.read import read_local
from posttrain.recipe.source import Source
from posttrain.recipe.tools import SandboxTool
from posttrain.tools.sandbox.dockerfile import read_dockerfile
from posttrain.tools.sandbox.episode import SIGNATURES
from posttrain.tools.sandbox.formats import read_task, task_filter
from posttrain.tools.sandbox.task import Task
from posttrain.tools.sandbox.verdicts import reward_of
from posttrain.tools.session import SessionError
from posttrain.utils.errors import RowError
from support.agent_tasks import R2E_ROW, SWE_ROW, write_harbor_task
from support.files import write_rows

CONTEXT = {name: pack(name.encode()) for name in ("a.txt", "b.txt", "src/c.py", "src/d/e.py")}


def read(path):
    source = Source(path=str(path))
    rows = task_filter(SandboxTool(kind="sandbox", image="base"), source)
    return dict(rows.kept(read_local(source))), list(rows.stats.counts)


@pytest.mark.parametrize(
    ("line", "copied"),
    [
        ("COPY a.txt /app/x", ["x"]),
        ("COPY a.txt .", ["a.txt"]),
        ("copy --chown=1:1 *.txt \\\n  # A comment\n  data/", ["data/a.txt", "data/b.txt"]),
        ("COPY src /app/lib", ["lib/c.py", "lib/d/e.py"]),
        ('COPY ["./src/", "./"]', ["c.py", "d/e.py"]),
        ("COPY . /app", list(CONTEXT)),
        ("COPY a.txt /etc/a", None),
        ("RUN true", None),
    ],
)
def test_only_files_in_the_work_folder_need_no_build(line, copied):
    files = read_dockerfile(f"FROM base\nWORKDIR /app\n{line}\nCMD sleep 1\n", CONTEXT).files_in_workdir()
    assert (files and list(files)) == copied


@pytest.mark.parametrize("line", ["FROM other", "COPY --from=x /a /b", "COPY absent .", "ADD https://example.org/x ."])
def test_what_only_docker_could_build_is_refused(line):
    with pytest.raises(RowError, match="its Dockerfile"):
        read_dockerfile(f"FROM base\n{line}\n", CONTEXT)


def test_a_harbor_task_has_its_limits_and_loses_its_canary(tmp_path):
    config = '[agent]\ntimeout_sec = 30\n[environment]\nmemory = "512M"\nenv = {MODE = "${MODE:-quick}"}\n'
    write_harbor_task(tmp_path / "set/one", config=config, instruction="<!-- canary GUID 1 -->\n\nWrite it.\n")
    (row,) = read_local(Source(path=str(tmp_path / "set")))
    task = read_task(row.value)
    assert (row.value["id"], row.value["prompt"]) == ("one", "Write it.")
    assert (task.image, task.workdir, list(task.files)) == ("base", "/app", ["input"])
    assert (task.episode_timeout, task.test_timeout, task.memory) == (30, 600, 0.5) and "MODE=quick" in task.preamble


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": "[[steps]]\nname = 'a'"}, "several steps"),
        ({"config": "version = "}, "task.toml is not valid"),
        ({"config": "[environment]\ngpus = 1"}, "needs gpus"),
        ({"config": "[verifier]\nenv = {KEY = '${OPENAI_API_KEY}'}"}, "from your environment"),
        ({"config": "[agent]\ntimeout_sec = 'long'"}, "episode_timeout"),
        ({"more": {"environment/docker-compose.yaml": "services: {main: {}, db: {}}"}}, "several containers"),
    ],
)
def test_a_harbor_task_that_cannot_run_is_dropped_alone(tmp_path, changes, cause):
    write_harbor_task(tmp_path / "good")
    write_harbor_task(tmp_path / "bad", **changes)
    kept, (dropped,) = read(tmp_path)
    assert list(kept) == ["good"] and cause in dropped


def test_a_task_cannot_link_to_the_user_s_files(tmp_path):
    (tmp_path / "secret").write_text("key")
    (write_harbor_task(tmp_path / "task") / "environment/link").symlink_to(tmp_path / "secret")
    assert read(tmp_path / "task") == ({}, ["it has a link that leads out of its folder"])


@pytest.mark.parametrize("name", ["../x", "/etc/x", ""])
def test_a_row_s_files_stay_in_its_folder(name):
    with pytest.raises(RowError, match="not a relative path"):
        read_task({"test": "true", "files": {name: "x"}})


def test_published_rows_give_their_image_and_a_prompt_without_the_fix(tmp_path):
    from posttrain.data.normalise import normalise

    write_rows(tmp_path / "rows.jsonl", [SWE_ROW, R2E_ROW | {"id": "r2e"}])
    tasks, dropped = read(tmp_path / "rows.jsonl")
    images = ["xingyaoww/sweb.eval.x86_64.demo_s_calc-1:latest", R2E_ROW["docker_image"]]
    assert [task.image for task in tasks.values()] == images and not dropped
    for row in (SWE_ROW, R2E_ROW):
        (message,) = normalise(row, "prompts")["prompt"]
        assert message["content"].endswith("/testbed.\n\nadd() subtracts.")


def summary(*lines):
    return "\n".join(["=== short test summary info ===", *lines])


SWE = Task(test_command="", verdict="swe-gym", expected={"t.py::new[a": "FAIL_TO_PASS", "t.py::old": "PASS_TO_PASS"})
R2E = Task(test_command="", verdict="r2e-gym", expected={"\x1b[1mA.new\x1b[0m": "PASSED", "old": "FAILED"})


@pytest.mark.parametrize(
    ("task", "output", "reward"),
    [
        (SWE, summary("PASSED t.py::new[a b]", "XFAIL t.py::old"), 1),
        (SWE, summary("PASSED t.py::new[a b]", "FAILED t.py::new[a c] - no", "PASSED t.py::old"), 0),
        (SWE, summary("SKIPPED [1] t.py:3: no", "PASSED t.py::old"), 0),
        (SWE, summary("PASSED t.py::new[a", "PASSED t.py::old") + "\n" + summary("ERROR t.py"), 0),
        (SWE, "PASSED t.py::new[a\nPASSED t.py::old", 0),
        (R2E, summary("\x1b[32mPASSED\x1b[0m t.py::A::new", "FAILED t.py::old - PASSED"), 1),
        (R2E, summary("PASSED t.py::A::new", "PASSED t.py::old"), 0),
        (R2E, summary("PASSED t.py::A::new"), 0),
    ],
)
def test_pytest_s_last_summary_decides(task, output, reward):
    assert reward_of(task, 0, output, {}.get) == reward


@pytest.mark.parametrize(
    ("files", "reward"),
    [
        ({"reward.txt": "0.5\n"}, 0.5),
        ({"reward.txt": "0", "reward.json": '{"reward": 1, "speed": 0}'}, 1),
        ({"reward.txt": "1000"}, 1),
        ({"reward.json": '{"a": 1, "b": 0}'}, 0.5),
        *((files, None) for files in ({}, {"reward.txt": ""}, {"reward.txt": "nan"}, {"reward.json": "{}"})),
    ],
)
def test_harbor_s_reward_file(files, reward):
    task = Task(test_command="", verdict="harbor")
    if reward is None:
        with pytest.raises(SessionError):
            reward_of(task, 0, "", files.get)
    else:
        assert reward_of(task, 1, "", files.get) == reward


def test_the_tests_exit_status_exposes_a_forged_summary_and_a_crash_earns_nothing():
    assert reward_of(SWE, 1, summary("PASSED t.py::new[a", "PASSED t.py::old"), {}.get) == 0
    assert reward_of(Task(test_command="", verdict="harbor"), 1, "", {}.get) == 0


def test_the_tiny_model_is_taught_the_real_schema():
    assert json.dumps(SIGNATURES["bash"].schema()) == json.dumps(toy.BASH)
