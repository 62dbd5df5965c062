"""Turn a row into a task: one of Harbor, SWE-Gym or R2E-Gym as it is published, or one in posttrain's own layout."""

import re
import shlex
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from posttrain.data.harbor import COMPOSE_FILES, Files, pack, unpack
from posttrain.data.normalise import Row
from posttrain.data.row_filter import Columns, RowFilter, matches_where, row_id
from posttrain.data.values import as_text, from_json
from posttrain.recipe.source import Source
from posttrain.recipe.tools import SandboxTool
from posttrain.tools.sandbox.dockerfile import read_dockerfile
from posttrain.tools.sandbox.task import TEST_SETUP, Task
from posttrain.utils.errors import RowError

# A repository's tests run inside it, so they also read its settings, its environment and its history.
REPOSITORY_SETUP = [*TEST_SETUP, "pyproject.toml", "setup.cfg", "tox.ini", ".venv", ".git", "tests"]
# The history in these images holds the commit that fixes the task.
FORGET_HISTORY = """rm -rf .git
(git init -q && git add -A && git -c user.name=task -c user.email=task@localhost commit -qm Start) || true
"""
R2E_SECRETS = "r2e_tests run_tests.sh syn_issue.json expected_test_output.json execution_result.json parsed_commit.json"
R2E_SECRETS += " modified_files.json modified_entities.json"
_NO_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_FROM_THE_HOST = re.compile(r"\$\{\w+(:-(.*?))?\}")


def read_task(columns: Columns) -> Task:
    readers = {"harbor": _harbor, "test_patch": _swe_gym, "expected_output_json": _r2e_gym, "test": _own}
    if not (name := next((name for name in readers if name in columns), None)):
        raise RowError("no `test`, and it is no task of Harbor, SWE-Gym or R2E-Gym")
    try:
        return readers[name](columns)
    except ValidationError as error:
        fault = error.errors()[0]
        raise RowError(f"its task is not valid: {fault['loc'][0]}: {fault['msg']}") from None
    except KeyError as error:
        raise RowError(f"its task lacks {error}") from None
    except (AttributeError, TypeError, ValueError, IndexError, YAMLError) as error:
        raise RowError(f"its task cannot be read: {error}") from None


def task_filter(tool: SandboxTool, source: Source) -> RowFilter[tuple[str | None, Task]]:
    """Return a filter that gives each row's id and task."""

    def read(row: Row, columns: Columns) -> tuple[str | None, Task]:
        if not matches_where(tool.where, columns):
            raise RowError("it is not offered the sandbox")
        task = read_task(columns)
        task.image_under(tool)
        return row_id(columns) or columns.get("instance_id"), task

    return RowFilter(source, "prompts", read)


def _texts(files: dict[str, Any]) -> Files:
    """Parquet gives every row the names of all rows' files, with no content for those that it lacks."""
    texts = {name: as_text(text) for name, text in files.items() if text is not None}
    return {name: pack(text.encode(), text.startswith("#!")) for name, text in texts.items()}


def _script(text: Any) -> str:
    return as_text(text).replace("\r\n", "\n")


def _own(columns: Columns) -> Task:
    files, tests = (_texts(from_json(columns.get(name) or {}, f"the {name}")) for name in ("files", "test_files"))
    if not (test := _script(columns["test"])).strip():
        raise RowError("its `test` is empty")
    return Task(
        image=columns.get("docker_image") or None,
        workdir=columns.get("workdir") or None,
        files=files,
        tests=tests,
        test_command=f"set -e\n{test}",
        solve_command=_script(columns.get("solution", "")),
    )


def _exports(variables: dict[str, Any]) -> str:
    """Harbor would fill in `${NAME}` from the user's environment, which no task may read here."""

    def default(found: re.Match[str]) -> str:
        if not found[1]:
            raise RowError(f"it asks for {found[0]} from your environment")
        return found[2]

    values = (f"{name}={_FROM_THE_HOST.sub(default, str(value))}" for name, value in variables.items())
    return "".join(f"export {shlex.quote(each)}\n" for each in values)


def _harbor_gib(own: dict[str, Any]) -> float | None:
    if "memory" in own and "memory_mb" not in own:
        text = str(own["memory"]).strip().upper()
        return float(text[:-1]) / {"G": 1, "M": 2**10, "K": 2**20}[text[-1]]
    return own["memory_mb"] / 2**10 if own.get("memory_mb") else None


def _harbor_image(own: dict[str, Any], context: Files) -> dict[str, Any]:
    """Return the fields that say what the container starts with. As in Harbor, a `docker_image` is not built again."""
    for name in context.keys() & COMPOSE_FILES:
        if set((YAML(typ="safe").load(unpack(context[name])) or {}).get("services") or ()) - {"main"}:
            raise RowError("it needs several containers")
    if "Dockerfile" not in context:
        files = {} if context.keys() & COMPOSE_FILES else context
        return {"image": own.get("docker_image"), "workdir": own.get("workdir"), "files": files}
    text = unpack(context["Dockerfile"]).decode("utf-8-sig")
    if image := own.get("docker_image"):
        return {"image": image, "workdir": own.get("workdir") or read_dockerfile(text, {}, ("WORKDIR",)).workdir}
    found = read_dockerfile(text, context)
    workdir = own.get("workdir") or found.workdir
    copied = found.files_in_workdir() if workdir == found.workdir else None
    start = {"build": found.steps} if copied is None else {"files": copied}
    return start | {"image": found.base, "workdir": workdir, "preamble": "".join(f"{x}\n" for x in found.exports)}


def _harbor(columns: Columns) -> Task:
    if fault := (given := columns["harbor"]).get("fault"):
        raise RowError(fault)
    parts = ("environment", "agent", "verifier", "solution")
    own, agent, verifier, solution = (given["config"].get(name, {}) for name in parts)
    unsupported = [key for key in ("gpus", "tpu", "mcp_servers", "healthcheck") if own.get(key)]
    if verifier.get("environment") or verifier.get("environment_mode") == "separate":
        unsupported.append("an environment of the verifier's own")
    if unsupported or own.get("os", "linux") != "linux":
        raise RowError(f"it needs {[*unsupported, own.get('os')][0]}, which the sandbox does not give")
    limits = {"episode_timeout": agent.get("timeout_sec"), "test_timeout": verifier.get("timeout_sec")}
    fields: dict[str, Any] = _harbor_image(own, given["environment"]) | {"memory": _harbor_gib(own)} | limits
    fields["preamble"] = fields.get("preamble", "") + _exports(own.get("env", {}))
    # A copy that was unpacked from an archive may have lost its modes.
    tests, solved = (
        {path: (file[0] or path.endswith(".sh"), file[1]) for path, file in given[name].items()}
        for name in ("tests", "solution")
    )
    return Task(
        **{name: value for name, value in fields.items() if value is not None},
        tests=tests,
        test_command=_exports(verifier.get("env", {})) + "/tests/test.sh",
        verdict="harbor",
        solution=solved,
        solve_command=_exports(solution.get("env", {})) + "/solution/solve.sh" if "solve.sh" in solved else "",
    )


def _swe_gym(columns: Columns) -> Task:
    patch, repository = columns["test_patch"], columns["repo"].lower()
    changed = [path.strip('"') for path in re.findall(r'^diff --git "?a/.* "?b/(.*)', patch, re.MULTILINE)]
    chosen = [path for path in changed if not path.endswith(_NO_TESTS)]
    if repository == "python/mypy":  # Its cases are data, which are chosen by name.
        chosen = ["-k", " or ".join(re.findall(r"\[case ([^\]]+)\]", patch))]
    lists = {name: from_json(columns.get(name.lower()) or [], name) for name in ("PASS_TO_PASS", "FAIL_TO_PASS")}
    if not lists["FAIL_TO_PASS"]:
        raise RowError("its FAIL_TO_PASS is empty, so doing nothing would pass")
    path = 'PYTHONPATH="$PWD" ' * (repository == "conan-io/conan")
    serial = "$(python -I -c 'import xdist' 2>/dev/null && echo -n0)"
    return Task(
        image=f"xingyaoww/sweb.eval.x86_64.{columns['instance_id'].replace('__', '_s_')}:latest".lower(),
        workdir="/testbed",
        preamble="source /opt/miniconda3/bin/activate testbed\n",
        setup=FORGET_HISTORY,
        protected=REPOSITORY_SETUP,
        restored=changed,
        tests=_texts({"test.patch": patch}),
        test_command=f"git -c safe.directory='*' apply /tests/test.patch && "
        f"{path}pytest -rA --color=no -p no:pretty {serial} {shlex.join(chosen)}",
        verdict="swe-gym",
        expected={test: name for name, tests in lists.items() for test in tests},
        solution=_texts({"fix.patch": columns.get("patch")}),
        solve_command="git apply /solution/fix.patch" if columns.get("patch") else "",
        test_timeout=1800,
    )


def _r2e_gym(columns: Columns) -> Task:
    changes = from_json(columns.get("parsed_commit_content") or {}, "the commit").get("file_diffs", [])
    contents = {change["header"]["file"]["path"]: change.get("new_file_content") for change in changes}
    fixed = {path: text for path, text in contents.items() if path.endswith(".py")}
    removed = [path for path, text in fixed.items() if text is None]
    return Task(
        image=columns["docker_image"],
        workdir="/testbed",
        preamble='export VIRTUAL_ENV=/testbed/.venv PATH="/testbed/.venv/bin:$PATH"\n',
        setup=f"rm -rf {R2E_SECRETS}\n{FORGET_HISTORY}",
        hidden=["/r2e_tests"],
        protected=REPOSITORY_SETUP,
        restored=["run_tests.sh", "r2e_tests"],
        test_command="[ -e r2e_tests ] || cp -r /r2e_tests r2e_tests\nbash run_tests.sh",
        verdict="r2e-gym",
        expected=from_json(columns["expected_output_json"], "the expected verdicts"),
        solution=_texts(fixed),
        solve_command=f"cp -r /solution/. . && rm -f -- {shlex.join(removed)}" if fixed else "",
        test_timeout=300,
    )
