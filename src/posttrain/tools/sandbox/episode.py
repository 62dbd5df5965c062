"""An episode works in one container, and is tested in another, which gets only its work folder.

The agent's folder may hold any link, so nothing outside a container ever opens a path in it.
"""

import base64
import io
import os
import re
import shlex
import signal
import stat
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.normalise import Row
from posttrain.recipe.tools import SandboxTool
from posttrain.store.sandboxes import ContainerSpec, Limits
from posttrain.tools.sandbox.container import ENDED, Output, Sandbox, Shell
from posttrain.tools.sandbox.formats import read_task
from posttrain.tools.sandbox.task import Task, TaskImage, write_files
from posttrain.tools.sandbox.verdicts import reward_of
from posttrain.tools.session import Provider, Session, SessionError, ToolResult, error_result
from posttrain.tools.signatures import ToolSignature
from posttrain.utils.errors import RowError

GIB, SETUP_SECONDS, MAX_EDITED, MAX_TEST_OUTPUT = 2**30, 1800, 2**20, 2**23
WORK, FILES = "/.task/work", "/.task/files"
# `python -m pytest` would import a file of such a name from the work folder, in place of the library.
LIBRARIES = {"pytest", "_pytest", "pluggy", "iniconfig", "py", "pygments", "packaging", "xdist", "exceptiongroup"}
LIBRARIES |= {"unittest", "tomli"}
# The agent has put a link or a file in the place of a folder that holds something protected.
OBSTRUCTED = 3
RESTORE = """
chosen() {{ find . -mindepth 1 \\( {chosen} \\) -prune -print0; }}
is_plain() {{
    local folder=$work/$(dirname -- "$1")
    [ "$(realpath -m -- "$work/$1")" = "$work/${{1#./}}" ] && mkdir -p -- "$folder" || exit 3
}}
(
    work=$(realpath -- {work}) && chmod u+rwx "$work" && cd "$work" || exit 1
    find . -type d ! -perm -700 -exec chmod u+rwx {{}} \\; && chosen | xargs -0r rm -rf || exit 1
    for path in {restored}; do [ ! -e "$(dirname -- "$path")" ] || is_plain "$path"; done
    for original in {originals}; do
        cd "$original" || exit 1
        while IFS= read -r -d '' path; do
            is_plain "$path" && cp -a -- "$path" "$work/$path" || exit 1
        done < <(chosen)
    done
)
"""


def bash(command: str) -> None:
    """Run a command in the task's shell, which has no network.

    Args:
        command: A line or a script of bash.
    """


def edit(path: str, new: str, old: str = "") -> None:
    """Replace a piece of a text file, or write a whole file.

    Args:
        path: The file's path.
        new: The text to put in.
        old: The text to replace, which must occur once. Without it, the whole file is written.
    """


SIGNATURES = {function.__name__: ToolSignature(function.__name__, function) for function in (bash, edit)}


class SandboxProvider(Provider):
    def __init__(self, settings: SandboxTool, images: dict[str, Any]) -> None:
        """`images` holds each fetched image by its key, or why it could not be had."""
        super().__init__([each.schema() for each in SIGNATURES.values()], has_reward=True)
        self.settings, self.images = settings, images

    def read(self, row: Row, columns: dict[str, Any]) -> dict[str, Any]:
        task = read_task(columns)
        task.image_under(self.settings)
        if isinstance(image := self.images.get(task.image_key, "its image was not fetched"), str):
            raise RowError(image)
        # A stored row needs neither of these, and so could not give the solution away.
        own = task.model_dump(exclude_defaults=True, exclude={"build", "solution", "solve_command"})
        return {"sandbox": {"task": own, "image": task.image_key}}

    def open(self, row: Row, start: Any) -> Session:
        given = row["given"]["sandbox"]
        image = TaskImage.model_validate(self.images[given["image"]])
        return SandboxSession(Task.model_validate(given["task"]), image, self.settings)


def _restoring(task: Task, work: str, originals: list[str]) -> str:
    names = [word for name in task.protected for word in ("-o", "-name", name)]
    # Outside a repository, a task may well ask for a file with the name of a standard module, such as queue.py.
    libraries = LIBRARIES | (sys.stdlib_module_names if task.verdict in ("swe-gym", "r2e-gym") else set())
    modules = r"\./\(" + r"\|".join(sorted(libraries)) + r"\)\(\.pyc?\|\.[^/]*so\|/__init__\.[^/]*\)"
    names += ["-o", "-regex", modules, "-o", "-regex", r"\./[^/]*\.\(dist\|egg\)-info"] * bool(task.protected)
    escaped = [re.sub(r"[*?[\\]", r"\\\g<0>", f"./{path}") for path in task.restored]
    paths = [word for path in escaped for word in ("-o", "-path", path)]
    lists = {"chosen": ["-false", *names, *paths], "restored": task.restored, "originals": originals, "work": [work]}
    return RESTORE.format(**{name: shlex.join(words) for name, words in lists.items()})


class SandboxSession(Session):
    def __init__(self, task: Task, image: TaskImage, settings: SandboxTool) -> None:
        self.task, self.image, self.settings = task.with_settings(settings), image, settings
        self.sandbox: Sandbox | None = None
        self.shell: Shell | None = None
        self.started, self.spent = False, 0.0
        self.exceeded: str | None = None
        self.test_output = ""
        self.agent_mounts = dict.fromkeys(self.task.hidden, "empty")

    def _opened(self) -> Sandbox:
        """Return the sandbox with a fresh copy of the task's files. It is taken only once it is needed."""
        if self.sandbox is None:
            self.sandbox = Sandbox()
            try:
                for name in ("work", "files"):
                    write_files(self.task.files if name == "files" or not self.image.filled else {}, self._path(name))
            except OSError as error:
                raise SessionError(f"the task's files could not be written: {error.strerror}") from None
            if self.image.filled:
                script = f"cp -a {shlex.quote(self.image.workdir)}/. {FILES}/. {WORK} && chmod u+rwx {WORK}"
                if (done := self._beside_image(script)).status != 0:
                    raise SessionError(f"the task's files could not be copied: {done.text.strip() or done.why}")
        return self.sandbox

    def _path(self, name: str) -> Path:
        assert self.sandbox
        return self.sandbox.folder / name

    def _beside_image(self, script: str) -> Output:
        """Run a script of ours where the work folder does not hide the image's own."""
        spec = ContainerSpec(
            image=self.image.file, workdir="/", scratch="setup", writable={WORK: "work"}, readable={FILES: "files"}
        )
        shell = self._opened().start(spec)
        done = shell.run(script, SETUP_SECONDS, 500)
        shell.stop()
        return done

    def _start(self, scratch: str, writable: dict[str, str], readable: dict[str, str], **more: bool) -> Shell:
        own = self.settings.dump(include={"processes", "cores"})
        limits = Limits(memory=int(self.task.memory * GIB), disk=int(self.settings.disk * GIB), **own)
        mounts = {"writable": {self.image.workdir: "work"} | writable, "readable": readable}
        places = {"image": self.image.file, "workdir": self.image.workdir, "scratch": scratch}
        return self._opened().start(ContainerSpec.model_validate(places | mounts | more | {"limits": limits}))

    def _shell(self) -> Shell:
        if self.shell is None:
            self.shell = self._start("agent", {"/logs": "agent-logs"}, self.agent_mounts, restarted=self.started)
            script = self.task.preamble + ("" if self.started else self.task.setup)
            done = self.shell.run(script, SETUP_SECONDS, 500) if script else Output("", 0)
            if done.status != 0 and not self.started:
                raise SessionError(f"the task could not be set up: {done.text.strip() or done.why}")
            self.started = True
        return self.shell

    def _stop_shell(self) -> None:
        shell, self.shell = self.shell, None
        self.exceeded = (shell and shell.stop()) or self.exceeded

    def _run(self, command: str, keep: int, seconds: float | None = None) -> Output:
        shell, started = self._shell(), time.monotonic()
        left = max(1e-3, self.task.episode_timeout - self.spent)
        done = shell.run(command, min(seconds or self.settings.timeout, left), keep)
        self.spent += time.monotonic() - started
        if done.status is None:
            self._stop_shell()
        return done

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            given = SIGNATURES[name].validate(arguments)
        except TypeError as error:
            return error_result(str(error))
        tool: Callable[..., Output] = self._bash if name == "bash" else self._edit
        done = tool(**given)
        if self.exceeded:
            return error_result(f"the sandbox {self.exceeded}, so the task has failed.", done=True)
        if self.spent >= self.task.episode_timeout:
            return error_result("the task's time is up.", done=True)
        text, half = done.text.rstrip(), self.settings.max_output // 2
        text = f"{text[:half]}\n[...]\n{text[len(text) - half :]}" if len(text) > self.settings.max_output else text
        if done.status is None:
            return ToolResult(f"{text}\n[Stopped, since {done.why}. The next command gets a new shell.]".lstrip(), True)
        return ToolResult(
            f"{text}\n[Exit status {done.status}]".lstrip() if done.status else text or "Done.", bool(done.status)
        )

    def _bash(self, command: str) -> Output:
        return self._run(command, 2 * self.settings.max_output)

    def _edit(self, path: str, new: str, old: str) -> Output:
        quoted, content = shlex.quote(path), new.encode(errors="replace")
        if old:
            read = self._run(
                f"({{ set +x -o pipefail; }} 2>/dev/null; head -c {MAX_EDITED + 1} < {quoted} | base64)", 2 * MAX_EDITED
            )
            if read.status != 0:
                return read
            try:
                before, piece = base64.b64decode(read.text), old.encode(errors="replace")
            except ValueError:
                return Output("A command in the background printed meanwhile. Send its output to a file.", 1)
            if len(before) > MAX_EDITED or before.count(piece) != 1:
                return Output("The file is too large." if len(before) > MAX_EDITED else _not_once(before, piece), 1)
            content = before.replace(piece, content)
        written = f"builtin printf %s '{base64.b64encode(content).decode()}' | base64 -d > {quoted}"
        return self._run(f'mkdir -p -- "$(dirname -- {quoted})" && {written}', 1000)

    def solve(self) -> Output:
        """Run the task's reference solution, as an agent would."""
        write_files(self.task.solution, self._opened().folder / "solution")
        self.agent_mounts["/solution"] = "solution"
        return self._run(self.task.solve_command, 1000, self.task.episode_timeout)

    def reward(self, reply: Reply) -> float:
        """Run the tests. What exceeds a limit there earns 0, or the model could escape a bad reward by hanging."""
        task, workdir = self.task, self.image.workdir
        self._stop_shell()
        folder = self._opened().folder
        if self.exceeded or (
            self.image.filled and _is_obstructed(self._beside_image(_restoring(task, WORK, [workdir, FILES])))
        ):
            return 0.0
        try:
            write_files(task.tests, folder / "tests")
            (folder / "logs" / "verifier").mkdir(parents=True)
        except OSError as error:
            raise SessionError(f"the tests could not be written: {error.strerror}") from None
        readable = {FILES: "files", "/tests": "tests"}
        self.shell = self._start("tester", {"/logs": "logs"}, readable, online=self.settings.tests_online)
        if not self.image.filled and _is_obstructed(
            self.shell.run(_restoring(task, workdir, [FILES]), SETUP_SECONDS, 500)
        ):
            return 0.0
        done = self.shell.run(
            f"bash -c {shlex.quote(task.preamble + task.test_command)}", task.test_timeout, MAX_TEST_OUTPUT
        )
        self.test_output = done.text + done.why
        self._stop_shell()
        if not self.exceeded and (done.why == ENDED or done.status == 128 + signal.SIGKILL):
            raise SessionError("the tests were killed, perhaps because the node ran out of memory")
        if self.exceeded or done.status is None or done.status > 128:
            return 0.0
        return reward_of(task, done.status, done.text, self._read_log)

    def _read_log(self, name: str) -> str | None:
        """Read a file now that all processes have ended. One that the tests could not have written is a forgery."""
        path = self._path("logs") / "verifier" / name
        try:
            modes = [os.lstat(each).st_mode for each in (path.parent, path)]
            is_plain = stat.S_ISDIR(modes[0]) and stat.S_ISREG(modes[1]) and modes[1] & 0o600 == 0o600
            with path.open(errors="replace") if is_plain else io.StringIO("0") as file:
                return file.read(10_000)
        except FileNotFoundError:
            return None
        except OSError:
            return "0"

    def close(self) -> None:
        if self.shell:
            self.shell.stream.close()
        if self.sandbox:
            self.sandbox.close()


def _is_obstructed(restored: Output) -> bool:
    if restored.status not in (0, OBSTRUCTED):
        raise SessionError(f"the tests could not be set up: {restored.text.strip() or restored.why}")
    return restored.status == OBSTRUCTED


def _not_once(content: bytes, piece: bytes) -> str:
    return f"`old` occurs {content.count(piece)} times in the file, and must occur once."
