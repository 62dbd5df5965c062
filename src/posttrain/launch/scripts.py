"""Job scripts, from the templates in `slurm/`."""

import re
import shlex
from pathlib import Path
from typing import Any

from posttrain import shipped
from posttrain.errors import InputError
from posttrain.launch.runtime import Runtime
from posttrain.store.jobs import Job, JobFolder, Segment


def render(template: str, folder: JobFolder, **values: Any) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    if odd := re.search(r'[%"\\\x00-\x1f]', str(folder.folder)):
        raise InputError(f"Slurm cannot take a folder with {odd[0]!r} in its name: {folder.folder}")
    options: dict[str, Any] = {"trim_blocks": True, "keep_trailing_newline": True, "undefined": StrictUndefined}
    templates = Environment(loader=FileSystemLoader(shipped.SLURM), **options)
    templates.filters |= {"quote": lambda value: shlex.quote(str(value)), "words": shlex.join}
    return templates.get_template(template).render(folder=folder, **values)


def _reads(segment: Segment) -> list[str]:
    return [path for spec in segment.specs for path in spec.step.reads]


def job_script(job: Job, folder: JobFolder, runtime: Runtime) -> str:
    commands = [
        runtime.arguments(["job", str(folder.folder), str(index)], segment.specs[0].image, _reads(segment))
        for index, segment in enumerate(job.segments)
    ]
    return render(
        "job.sbatch.j2",
        folder,
        **job.model_dump(include={"partition", "nodes", "cpus", "memory"}),
        name=job.slurm_name,
        minutes=job.minutes,
        job=job,
        site=runtime.site,
        commands=commands,
        prefix=runtime.prefix,
        variables=runtime.variables(),
    )


def new_folders(top: Path, jobs: list[Job]) -> list[JobFolder]:
    taken = max((int(number) for path in top.glob("*-*") if (number := path.name.split("-")[0]).isdecimal()), default=0)
    return [JobFolder(top / f"{taken + index:04}-{job.name}") for index, job in enumerate(jobs, 1)]
