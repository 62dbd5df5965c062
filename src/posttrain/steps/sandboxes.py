"""Fetch the images of a sandbox's tasks before the queue, and check a set of tasks for `posttrain score`."""

import json
import random
import shlex
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.data.read import read_local, read_source
from posttrain.plan.graph import SourceResolver, image_pin
from posttrain.recipe.source import Source
from posttrain.recipe.tools import SandboxTool
from posttrain.store.sandboxes import BUILD_FOLDER, TASK_IMAGES, ContainerSpec
from posttrain.tools.sandbox.container import Sandbox
from posttrain.tools.sandbox.episode import SandboxSession
from posttrain.tools.sandbox.formats import task_filter
from posttrain.tools.sandbox.task import DEFAULT_WORKDIR, Task, TaskImage, write_files
from posttrain.tools.session import SessionError
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import write_json
from posttrain.utils.processes import cores
from posttrain.worker.context import Context, Result

SHOWN_CHARACTERS, TRIED = 600, 5
PROGRAMS = "base64 chmod cp dirname find head ls mkdir realpath rm xargs"


def _write_build(task: Task, folder: Path) -> None:
    lines = []
    for number, step in enumerate(task.build):
        if isinstance(step, str):
            lines.append(step)
            continue
        write_files(step, folder / str(number))
        for path in step:  # Copied one by one, they can go into a folder that is a link, as /bin often is.
            source, target = shlex.quote(f"{BUILD_FOLDER}/{number}/{path}"), shlex.quote(f"/{path}")
            lines += [f'mkdir -p "$(dirname {target})"', f"rm -f {target}", f"cp {source} {target}"]
    folder.mkdir(exist_ok=True)
    (folder / "script").write_text("\n".join(lines) + "\n")


def provide_image(task: Task, name: str) -> tuple[TaskImage | str, str | None]:
    """Return the task's image, or why it cannot be had, and the reference that pins it. It starts the image once."""
    with closing(Sandbox()) as sandbox:
        if task.build:
            _write_build(task, sandbox.folder / "context")
        try:
            found = sandbox.ask("provide", name, task.image_key if task.build else None)
        except SessionError as error:
            raise StepError(f"The image {name} could not be fetched: {error}") from None
        if isinstance(found, str):
            return found, None
        workdir = (task.workdir or found["workdir"] or "").rstrip("/") or DEFAULT_WORKDIR
        try:
            shell = sandbox.start(ContainerSpec(image=found["file"], workdir="/", scratch="probe"))
            listed = shell.run(f"! [ -e {shlex.quote(workdir)} ] || ls -A {shlex.quote(workdir)}", 300, 100)
            lacking = shell.run(f"for each in {PROGRAMS}; do type $each >/dev/null 2>&1 || echo $each; done", 300, 100)
            shell.stop()
        except SessionError as error:
            return str(error), None
    if lacking.text:
        return f"its image lacks the program {lacking.text.split()[0]}", None
    return TaskImage(**found | {"workdir": workdir, "filled": bool(listed.text)}), found["reference"]


def fetch_images(context: Context) -> Result:
    """Fetch the image of every task. A row whose task cannot be read is left for `prepare` to drop and count."""
    tool, resolver = SandboxTool.model_validate(context.settings["tool"]), SourceResolver(context.run.store.workdir)
    tasks, solvable = dict[str, Task](), list[Task]()
    for number, source in enumerate(map(Source.model_validate, context.settings["sources"])):
        rows = read_source(source, context.inputs[f"data/{number}"])
        for _, task in task_filter(tool, source).kept(rows):
            tasks.setdefault(task.image_key, task)
            solvable += [task] if task.solve_command.strip() and len(solvable) < 100 * TRIED else []
    images, pins = dict[str, TaskImage | str](), {}
    for key, task in tasks.items():
        context.progress(len(images), len(tasks), "task images")
        label = image_pin(name := task.image_under(tool))
        images[key], reference = provide_image(task, resolver.pinned(label) or name)
        if reference:
            pins[label] = reference
            resolver.adopt({label: reference})
    found = {image.file: image.size for image in images.values() if not isinstance(image, str)}
    if missing := [why for why in images.values() if isinstance(why, str)]:
        if not found:
            raise InputError(f"No task has an image. Of the first, {missing[0]}.")
        context.warn(f"{len(missing)} task images cannot be had, and their rows are dropped. The first: {missing[0]}.")
    _try_solutions([(task, x) for task in solvable if not isinstance(x := images[task.image_key], str)], tool)
    write_json(
        context.out / TASK_IMAGES, {key: x if isinstance(x, str) else x.model_dump() for key, x in images.items()}
    )
    return {"images": len(found), "bytes": sum(found.values()), "pins": pins, "files": sorted(found)}


def _attempt(task: Task, image: TaskImage, tool: SandboxTool, solving: bool) -> tuple[float | None, str]:
    """Return the reward for the reference solution or for doing nothing, and the end of what was printed."""
    with closing(SandboxSession(task, image, tool)) as session:
        try:
            done = session.solve() if solving else None
            reward = session.reward(Reply.of(""))
        except SessionError as error:
            return None, f"{session.test_output[-SHOWN_CHARACTERS:]}\n{error}".strip()
        solved = f"{done.text}{done.why}\n" if done and done.status != 0 else ""
        return reward, session.exceeded or (
            solved[-SHOWN_CHARACTERS:] + session.test_output[-SHOWN_CHARACTERS:]
        ).strip()


def _try_solutions(tasks: list[tuple[Task, TaskImage]], tool: SandboxTool) -> None:
    """Refuse a set in which no reward could be earned here, as when its tests download something."""
    printed = ""
    for task, image in (tried := random.Random(0).sample(tasks, min(TRIED, len(tasks)))):
        reward, printed = _attempt(task, image, tool, solving=True)
        if reward:
            return
    if tried:
        raise InputError(
            f"The reference solutions of {len(tried)} tasks were tried, and none earned a reward. "
            f"`posttrain score` checks them all. The last one's tests ended with:\n{printed}"
        )


def _check_task(task: Task, image: TaskImage | str, tool: SandboxTool) -> dict[str, Any]:
    if isinstance(image, str):
        return {"solution": None, "nothing": None, "fault": "it has no image", "output": image}
    solved, printed = _attempt(task, image, tool, True) if task.solve_command.strip() else (None, "")
    idle, idle_printed = _attempt(task, image, tool, False)
    rewards = {"solution": solved, "nothing": idle}
    if idle is None or idle > 0:
        return rewards | {
            "fault": f"doing nothing {'is rewarded' if idle else 'gets no verdict'}",
            "output": idle_printed,
        }
    if not task.solve_command.strip():
        return rewards | {"fault": "it has no solution"}
    return rewards | ({} if solved and solved >= 1 else {"fault": "its solution fails", "output": printed})


def check_tasks(source: dict[str, Any], tool: dict[str, Any]) -> None:
    """Print a line for each task, and fail unless every solution passes and doing nothing earns nothing."""
    origin, settings = Source.model_validate(source), SandboxTool.model_validate(tool)
    rows, images, faults = task_filter(settings, origin), {}, Counter[str | None]()
    outcomes = list(rows.kept_outcomes(read_local(origin), map))
    for _, task in (each.value for each in outcomes):
        if task.image_key not in images:
            images[task.image_key] = provide_image(task, task.image_under(settings))[0]
    with ThreadPoolExecutor(cores()) as threads:
        tasks = [each.value[1] for each in outcomes]
        checked = threads.map(lambda task: _check_task(task, images[task.image_key], settings), tasks)
        for outcome, found in zip(outcomes, checked, strict=True):
            print(json.dumps({"id": outcome.value[0] or outcome.place} | found), flush=True)
            faults[found.get("fault")] += 1
    for line in rows.stats.dropped_lines():
        print(line, file=sys.stderr)
    sound, unread = faults.pop(None, 0), rows.stats.counts.total()
    summary = f"{sound} of {len(tasks) + unread} tasks are sound."
    if faults or unread or not sound:
        raise InputError(summary + "".join(f" For {count}, {fault}." for fault, count in faults.most_common()))
    print(summary, file=sys.stderr)
