"""What the fault drills share."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

from posttrain.worker.context import REPORT_SECONDS
from support.commands import COMMAND, set_options, wait_for
from support.files import read_rows
from support.tensors import same_weights

LONG_SFT = ["dpo=null", "grpo=null", "sft={steps: 40, save_every: 5}"]
# While the file `outage` exists, Python's calls on the work folder fail with the error that it names.
OUTAGE = """
import errno, os, sys
EVENTS = {"open", "os.rename", "os.mkdir", "os.listdir", "os.scandir", "os.remove", "os.link", "os.symlink"}
top = os.path.dirname(__file__)
def fail(event, arguments):
    if event in EVENTS and str(arguments[0]).startswith(top + "/work/") and os.path.lexists(top + "/outage"):
        try:
            name, only = os.readlink(top + "/outage").split(":")
        except FileNotFoundError:
            return
        if only in str(arguments[0]):
            raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)), str(arguments[0]))
sys.addaudithook(fail)
"""
HOLD = """
import os, time
def callback(metrics):
    if os.path.exists({work!r} + "/watched"):
        with open({work!r} + "/watched", "w") as file:
            file.write(str(metrics["step"]))
    while os.path.exists({work!r} + "/hold-" + str(metrics["step"])):
        time.sleep(0.05)
"""


class Hold:
    """A callback that keeps a stage still after each of these updates, before it saves, until the test releases it.

    A fault then comes at a known update, however quick or slow the machine is. If the test creates the file `watched`
    in the work folder, the callback writes the number of each update into it.
    """

    def __init__(self, project, kind, *updates):
        # Every image can see the work folder.
        self.work, self.kind = project.folder / "work", kind
        self.work.mkdir(exist_ok=True)
        for update in updates:
            (self.work / f"hold-{update}").touch()
        (callback := project.folder / "hold.py").write_text(HOLD.format(work=str(self.work)))
        self.setting = f"{kind}.callback={callback}"

    def wait(self, update):
        """Return the stage's scratch folder once training has reached this update and no checkpoint is under way."""

        def reached():
            paths = self.work.glob(f"work/{self.kind}-*/scratch/metrics.jsonl")
            with suppress(FileNotFoundError):  # A step that starts again clears its folder.
                there = [path.parent for path in paths if path.read_text().count("\n") >= update]
                return [scratch for scratch in there if not (scratch / "partial").exists()]

        return wait_for(reached, 900, 0.1)[0]

    def release(self, update):
        (self.work / f"hold-{update}").unlink()

    def warn_of_wall_time(self, update, stage=None):
        """Send the training job the signal that Slurm sends before the wall time, so that it saves this update."""
        self.wait(update)
        jobs = self.work.glob("runs/*/jobs/*/job.json")
        (job,) = (path for path in jobs if f'"{stage or self.kind}.train"' in path.read_text())
        subprocess.run(["scancel", "--batch", "--signal=USR1", json.loads(job.read_text())["id"]], check=True)
        wait_for(job.with_name("stop-0").exists)
        time.sleep(REPORT_SECONDS)  # A step looks for that file no more often than this.
        self.release(update)


class Launched(subprocess.Popen):
    """A command, and whatever it starts, which a mark in the environment gives away."""

    def __init__(self, *words, **env):
        self.mark, self.heard = uuid4().hex, b""
        command = [*COMMAND, *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        super().__init__(command, env=os.environ | env | {"DRILL": self.mark}, start_new_session=True, **pipes)

    def family(self):
        found = [
            each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("DRILL") == self.mark
        ]
        return sorted(found, key=lambda each: each.pid)

    def until(self, text):
        """Return once the command has printed this text."""
        while text.encode() not in self.heard:
            more = os.read(self.stdout.fileno(), 4096)
            assert more, self.heard.decode()
            self.heard += more

    def end(self, expect=None):
        said = (self.heard + self.communicate(timeout=600)[0]).decode()
        assert expect in (None, self.returncode) and "Traceback" not in said, said
        wait_for(lambda: not self.family(), 60, 0.2)
        return said


@contextmanager
def outage(project, error, only=""):
    (project.folder / "outage").symlink_to(f"{error}:{only}")
    yield
    (project.folder / "outage").unlink()


def launch(*sets, **env):
    return Launched("run", "small.yaml", *set_options(*sets), **env)


def assert_unbroken(project, stages=("sft",), workdir="work"):
    for stage in stages:
        ours, theirs = (project.folder / top / "runs/small" / stage for top in (workdir, "unbroken"))
        assert same_weights(ours / "model", theirs / "model")
        if (theirs / "metrics.jsonl").exists():
            curves = (
                [(line["step"], line["loss"]) for line in read_rows(top / "metrics.jsonl")] for top in (ours, theirs)
            )
            assert next(curves) == next(curves)
