"""Add up the estimates of a plan's steps: its hours, what is billed, and how much of that is idle."""

import math
from dataclasses import dataclass

from posttrain.plan.cpu_estimates import cpu_seconds
from posttrain.plan.estimates import Estimate, estimate
from posttrain.plan.eval_estimates import SECOND_LOOKS, EvalEstimate, estimate_evaluation
from posttrain.plan.plan import Plan
from posttrain.recipe.generate import GENERATE
from posttrain.recipe.site import Site
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.store.jobs import Job
from posttrain.store.kinds import kind_of

START_SECONDS = 120
"""Each step in a job is assumed to take this long to start, with its image, its imports and its weights."""


@dataclass(frozen=True)
class Costs:
    training: list[Estimate]
    evaluation: list[EvalEstimate]
    hours: dict[str, float]
    """This has the hours of each step that can be estimated, by its id. Second looks are left out."""
    jobs: list[Job]
    unknown: list[str]
    """The stages of these names train or generate for a time that cannot be estimated."""

    @classmethod
    def of(cls, plan: Plan, site: Site, jobs: list[Job]) -> "Costs":
        steps = [step for step in plan.pending if not (site.cluster and step.id in plan.reuse.unless_changed)]
        training, evaluation = (
            estimate(steps, plan.dims, site, plan.store),
            estimate_evaluation(plan, steps, site, jobs),
        )
        by_stage = {each.stage: each.hours or 0 for each in training}
        hours = {step.id: by_stage.get(step.stage, 0) for step in steps if step.kind in STAGE_KINDS}
        hours |= {id: own for each in evaluation if each.name != SECOND_LOOKS for id, own in each.step_hours.items()}
        light = {step.id: cpu_seconds(plan, step) for step in steps if kind_of(step.kind).gpus == "none" and plan.dims}
        hours |= {id: seconds / 3600 for id, seconds in light.items() if math.isfinite(seconds)}
        unknown = [step.stage for step in steps if step.kind in (*STAGE_KINDS, GENERATE) and not hours.get(step.id)]
        return cls(training, evaluation, hours, jobs, unknown)

    def _job_hours(self, job: Job) -> tuple[float, float]:
        """Return how long a job runs, and the share of that, in hours, in which no step has its GPUs."""
        total = idle = len(job.steps) * START_SECONDS / 3600
        for part in job.segments:
            total += (own := sum(self.hours.get(spec.step.id, 0) for spec in part.specs))
            idle += own * (1 - part.nodes * part.gpus / (job.nodes * job.gpus or 1))
        return total, idle

    @property
    def totals(self) -> dict[str, float]:
        timed = [(job, *self._job_hours(job)) for job in self.jobs]
        return {
            "hours": sum(self.hours.values()),
            "gpu_hours": sum(job.billing * hours for job, hours, _ in timed),
            "idle_gpu_hours": sum(job.billing * idle for job, _, idle in timed),
            "second_look_gpu_hours": sum(each.gpu_hours or 0 for each in self.evaluation if each.name == SECOND_LOOKS),
            "jobs": len(self.jobs),
            "queue_waits": sum(math.ceil(3600 * hours / (job.seconds - job.grace or 1)) for job, hours, _ in timed),
        }
