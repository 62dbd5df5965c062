"""Group steps into few Slurm jobs, since each job waits in the queue.

Training decides the size of a job. Inference adapts to the training beside it, and steps that need no GPU stay in the
job if they are short.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from posttrain.plan.cpu_estimates import cpu_seconds
from posttrain.plan.eval_estimates import device_seconds
from posttrain.plan.plan import Plan
from posttrain.plan.resources import Placement, check_limits, place_step
from posttrain.recipe.common import seconds
from posttrain.recipe.site import CpuJobClass, Site, Slurm
from posttrain.store.jobs import Job, JobSegment
from posttrain.store.kinds import kind_of
from posttrain.store.spec import Spec, Step

MAX_IDLE_SECONDS = 300
"""GPUs may wait this long for steps that do not use them, rather than wait in the queue again."""


def _use(step: Step) -> str:
    return "none" if step.adopt_only else kind_of(step.kind).gpus


def _asked(step: Step) -> dict[str, Any]:
    return {**kind_of(step.kind).resources, **step.settings.get("resources", {})}


def _deciding_steps(steps: list[Step], plan: Plan) -> Iterator[Step]:
    """Yield the steps that get what they ask for: training, and work on CPUs that GPUs should not wait for."""
    for (use, _), group in groupby(steps, lambda step: (_use(step), step.branch)):
        own = list(group)
        if sum(cpu_seconds(plan, step) for step in own) > MAX_IDLE_SECONDS if use == "none" else use != "replicated":
            yield from own


class _Allocations:
    """This gives each of a sequence of steps the allocation of its job."""

    def __init__(self, steps: list[Step], plan: Plan, site: Site) -> None:
        assert site.cluster is not None
        self.steps, self.own = steps, {step.id: place_step(step, site.cluster) for step in steps}
        self.work = device_seconds(plan, steps, site)
        self.jobs = {step.id: self.own[step.id] for step in _deciding_steps(steps, plan)}
        self._join_neighbours()
        # Inference that could join no training gets its own job, which short steps may join in turn.
        self.jobs = {step.id: self.own[step.id] for step in steps if _use(step) != "none"} | self.jobs
        self._join_neighbours()
        self.jobs = self.own | self.jobs

    def _join_neighbours(self) -> None:
        """Let each step without a job join that of the step before it, or else that of the step after it."""
        for placed, step in [*pairwise(self.steps), *pairwise(reversed(self.steps))]:
            job = self.jobs.get(placed.id)
            if job and step.id not in self.jobs and step.branch == placed.branch and self._fits(step, job):
                self.jobs[step.id] = job

    def _fits(self, step: Step, job: Placement) -> bool:
        if isinstance(job.job_class, CpuJobClass) or _use(step) == "none":
            return not isinstance(job.job_class, CpuJobClass)
        own, asked = self.own[step.id], _asked(step)
        least = own.gpus if "devices" in asked else asked.get("tensor_parallel", 1) + step.needs.judge_devices
        if job.gpus < min(least, own.gpus):
            return False
        if "time" in asked and seconds(own.time) != seconds(job.time):
            return False
        if "devices" in asked and (job.nodes, job.gpus) != (own.nodes, own.gpus):
            return self._seconds(step, own) <= MAX_IDLE_SECONDS
        no_smaller = job.gpus >= own.gpus and seconds(job.time) >= seconds(own.time)
        return no_smaller or self._seconds(step, job) <= seconds(job.time)

    def _seconds(self, step: Step, size: Placement) -> float:
        return self.work.get(step.id, float("inf")) / max(1, size.nodes * size.gpus - step.needs.judge_devices)

    def used(self, step: Step) -> Placement:
        """Return the part of its job that a step uses. Short inference is not worth loading on further nodes."""
        job, own = self.jobs[step.id], self.own[step.id]
        if _use(step) != "replicated" or "devices" in _asked(step):
            return own
        return replace(job, nodes=1) if self._seconds(step, replace(job, nodes=1)) <= MAX_IDLE_SECONDS else job


def _segments(specs: Iterable[Spec], used: Callable[[Step], Placement]) -> list[JobSegment]:
    def shape(spec: Spec) -> tuple[int, int, str | None]:
        size = used(spec.step)
        return size.nodes, size.gpus, spec.image_name

    return [JobSegment(nodes=nodes, gpus=gpus, specs=list(group)) for (nodes, gpus, _), group in groupby(specs, shape)]


def _job(name: str, segments: list[JobSegment], placement: Placement, slurm: Slurm, requeues: bool) -> Job:
    job_class = placement.job_class
    check_limits(name, placement, slurm)
    node, share = slurm.node, placement.gpus / slurm.node.gpus if slurm.node.gpus else 1
    own = job_class if isinstance(job_class, CpuJobClass) else None
    return Job(
        name=name,
        segments=segments,
        partition=job_class.partition,
        seconds=seconds(placement.time),
        nodes=placement.nodes,
        gpus=placement.gpus,
        cpus=own.cpus if own else max(1, int(node.cpus * share)),
        memory=own.memory if own else max(1, int(node.memory * share)),
        billing=placement.nodes * placement.gpus * node.gpu_billing,
        grace=min(seconds(slurm.save_before), max(60, seconds(placement.time)) // 3) if requeues else 0,
        hang_after=seconds(slurm.hang_after),
        max_requeues=slurm.max_requeues,
        # With part of a node, Slurm chooses the cores, and those next to a GPU may not be among them.
        numa_binding=slurm.numa_binding if share == 1 else None,
    )


def chain_jobs(specs: list[Spec], plan: Plan, site: Site) -> list[Job]:
    """Put consecutive steps with the same allocation in one job. Trials never share a job."""
    slurm, allocations, jobs = site.cluster, _Allocations([spec.step for spec in specs], plan, site), []
    assert slurm is not None
    for (placement, _), group in groupby(specs, lambda spec: (allocations.jobs[spec.step.id], spec.step.branch)):
        members = list(group)
        name = "+".join(dict.fromkeys([members[0].step.name, members[-1].step.name]))
        jobs.append(_job(name, _segments(members, allocations.used), placement, slurm, requeues=True))
    return jobs


def single_job(name: str, specs: list[Spec], site: Site, time: str | None = None) -> Job:
    """Put all steps in one job on the debugging partition, which may not allow a second job."""
    slurm = site.cluster
    assert slurm is not None
    segments = _segments(specs, lambda step: place_step(step, slurm))
    nodes, gpus = max(each.nodes for each in segments), max(each.gpus for each in segments)
    placement = Placement(slurm.debug, nodes, gpus or min(1, slurm.node.gpus), time or slurm.debug.time)
    return _job(name, segments, placement, slurm, requeues=False)
