"""A Slurm job's folder records what the job is to run, and what each attempt has done."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from posttrain.store.coordination import Notes
from posttrain.store.runs import Run
from posttrain.store.spec import FORMAT, Record, Spec, Step
from posttrain.utils.errors import InputError
from posttrain.utils.files import write_json

FAILED_STATES = ("FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED")
FINAL_STATES = ("ENDED", "COMPLETED", *FAILED_STATES)


class JobSegment(Record):
    """One `srun` runs the steps of a segment in turn, in one image."""

    nodes: int
    gpus: int
    """This counts the GPUs on each node."""
    specs: list[Spec]


class Job(Record):
    format: int = FORMAT
    name: str
    segments: list[JobSegment]
    partition: str
    seconds: int
    nodes: int
    gpus: int
    cpus: int
    memory: int
    billing: float
    """Each hour of the job costs this many GPU-hours."""
    grace: int
    """A step has this many seconds to save. A job with none is never requeued."""
    hang_after: int
    max_requeues: int
    numa_binding: str | None = None
    keep_going: bool = False
    """If this is set, a segment runs even after the one before it has failed."""
    id: str | None = None
    after: list[str] = Field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [spec.step for segment in self.segments for spec in segment.specs]

    @property
    def step_ids(self) -> set[str]:
        return {step.id for step in self.steps}

    @property
    def run(self) -> str:
        return self.segments[0].specs[0].run

    @property
    def slurm_name(self) -> str:
        return f"{self.run}.{self.name}"

    @property
    def minutes(self) -> int:
        return math.ceil(self.seconds / 60)


@dataclass(frozen=True)
class JobFolder(Notes):
    @property
    def script(self) -> Path:
        return self.folder / "job.sbatch"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    def stop_file(self, attempt: int) -> Path:
        """Return the file that makes training save and end once it exists."""
        return self.folder / f"stop-{attempt}"

    def read(self) -> Job:
        path = self.folder / "job.json"
        try:
            return Job.from_file(path)
        except ValueError:
            raise InputError(f"{path} is damaged. If Slurm no longer lists that job, remove its folder.") from None

    def write(self, job: Job) -> None:
        write_json(self.folder / "job.json", job.model_dump())

    def exit_status(self) -> int | None:
        """Return None unless the job script has run to its own end."""
        path = self.folder / "status"
        return int(text) if path.exists() and (text := path.read_text().strip()) else None

    def attempts(self) -> list[int]:
        """Return the seconds for which each attempt held its nodes, as the job script counts them."""
        return [int(path.read_text() or 0) for path in self.folder.glob("seconds-*")]

    def gpu_hours(self) -> float:
        return self.read().billing * sum(self.attempts()) / 3600


@dataclass(frozen=True)
class JobState:
    folder: JobFolder
    job: Job
    state: str
    """This is Slurm's state, or ENDED where Slurm has forgotten the job."""
    reason: str = ""
    time_left: str = ""

    @property
    def active(self) -> bool:
        return self.state not in FINAL_STATES


def job_folders(run: Run) -> list[JobFolder]:
    """Return the run's job folders in the order of submission."""
    return [JobFolder(path.parent) for path in sorted(run.folder.glob("jobs/*/job.json"))]


def gpu_hours(run: Run) -> float:
    return sum(folder.gpu_hours() for folder in job_folders(run))


def set_cap(run: Run, cap: float | None) -> None:
    """Cap the run's GPU-hours, also for jobs that are already queued. A cap stays until another is given."""
    if cap is not None:
        Notes(run.folder).write_note("cap", {"gpu_hours": cap})


def cap_violation(run: Run) -> str | None:
    cap = (Notes(run.folder).read_note("cap") or {}).get("gpu_hours")
    if cap is None or (used := gpu_hours(run)) < cap:
        return None
    return f"The run has used {used:.3g} GPU-hours, and its cap is {cap:g}. Raise site.max_gpu_hours and run again."


def gpus_by_step(jobs: Iterable[Job]) -> dict[str, int]:
    """Map each step's id to the GPUs that it uses on all its nodes."""
    parts = (part for job in jobs for part in job.segments)
    return {spec.step.id: part.nodes * part.gpus for part in parts for spec in part.specs}
