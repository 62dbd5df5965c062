"""A plan says what a run would compute and cost. It needs neither torch nor the network."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from posttrain.api.recipes import Recipe, load
from posttrain.api.tables import Table
from posttrain.launch import submit
from posttrain.launch.lookup import open_site, require_account
from posttrain.launch.runtime import Runtime, expected_runtime, image_names
from posttrain.launch.start import plan_on
from posttrain.plan import plan as planning
from posttrain.plan.cautions import cost_warnings, fit_warnings, mix_warnings, replacement_warnings
from posttrain.plan.checks import memory_floor
from posttrain.plan.costs import Costs
from posttrain.plan.disk import estimate_disk
from posttrain.plan.estimates import layout_lines
from posttrain.plan.fit import check_fit
from posttrain.plan.reuse import INPUT_CORRECTED, recompute_reasons, reuse_lines
from posttrain.plan.task_images import count_task_images, image_line
from posttrain.report.overview import stage_table, wrapped
from posttrain.report.page.snapshot import counted, duration
from posttrain.report.stages import StageRow, measured_row, steps_by_stage
from posttrain.report.status import examples_line
from posttrain.report.tables import as_text, estimates_table, evaluation_table, figure, planned_jobs_table, table
from posttrain.store.jobs import gpus_by_step
from posttrain.store.kinds import kind_of
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError
from posttrain.utils.files import size_text, write_text


class Plan:
    """`plan` makes one. Printed, it is what `posttrain plan` shows."""

    def __init__(self, made: planning.Plan, runtime: Runtime) -> None:
        self._made, self._runtime, site, to_run = made, runtime, runtime.site, made.pending
        self._run = run = Run(made.store, made.recipe.name)
        self._jobs = submit.jobs_for(submit.outstanding_steps(made), made, runtime, run) if site.cluster else []
        self._disk = estimate_disk(made, to_run, run.store)
        self._corrected = recompute_reasons(made.wanted, made.reuse, run)
        if not site.cluster:
            check_fit(to_run, None, site)
        self._costs = costs = Costs.of(made, site, self._jobs)
        self.warnings: list[str] = [
            *made.warnings,
            *filter(None, [runtime.missing_requirement(to_run), self._disk.warning]),
            *fit_warnings(made, site, run.store),
            *cost_warnings(made.recipe, costs.training, costs.evaluation, site),
            *mix_warnings(made.recipe),
            *replacement_warnings(made, run),
        ]
        """These say what needs the user."""

    @property
    def stages(self) -> Table:
        """Return a row for each stage: an estimate if it is to run, and what was measured if it is reused."""
        return Table(map(asdict, self._rows))

    @property
    def steps(self) -> Table:
        return Table(map(self._step, self._made.wanted))

    @property
    def jobs(self) -> Table:
        names = ({"steps": [step.name for step in job.steps]} for job in self._jobs)
        return Table(job.model_dump(exclude={"segments"}) | own for job, own in zip(self._jobs, names, strict=True))

    @property
    def totals(self) -> dict[str, float | None]:
        """Return the sums of the estimates and the number of `jobs`. A sum that would leave out a stage is None."""
        return {
            name: None if self._costs.unknown and name != "jobs" else own for name, own in self._costs.totals.items()
        }

    def write_scripts(self, folder: str | Path) -> None:
        """Write the job scripts there, for reading."""
        runtime, site = self._runtime.with_secrets(self._made.recipe.secret_variables), self._runtime.site
        if site.cluster is None:
            raise InputError(f"--scripts: the site '{site.name}' has no scheduler. Try --site lumi.")
        require_account(site, ("workdir", "image_dir"))
        for job, own in zip(self._jobs, submit.new_folders(self._run.folder / "jobs", self._jobs), strict=True):
            write_text(Path(folder, f"{own.folder.name}.sbatch"), submit.job_script(job, own, runtime))

    def to_dict(self) -> dict[str, Any]:
        """Return all that `posttrain plan --json` prints."""
        made, site = self._made, self._runtime.site
        return {
            "name": made.recipe.name,
            "site": site.name,
            "workdir": site.workdir,
            "stages": self.stages,
            "totals": self.totals,
            "steps": self.steps,
            "warnings": self.warnings,
            "unresolved": self._unresolved,
            "memory_floor_gib": memory_floor(made.recipe),
            "estimates": list(map(asdict, self._costs.training)),
            "disk": asdict(self._disk),
            "evaluation": list(map(asdict, self._costs.evaluation)),
            "worked_examples": self._examples,
            "task_images": count_task_images(made),
            "jobs": self.jobs,
            "recipe": made.recipe.dump(exclude_none=True),
        }

    def describe(self, verbose: bool = False) -> str:
        """Return the plan as text for one screen, or with `verbose` that of every step, job and estimate."""
        site = self._runtime.site
        title = f"Run '{self._run.name}' on the site '{site.name}', in {site.workdir}"
        closing = [*map(image_line, count_task_images(self._made)), *(f"Warning: {each}" for each in self.warnings)]
        if verbose:
            return "\n".join([title, *stage_table(self._rows), *self._details(), *self._total_lines(), *closing])
        sentences = [*self._total_lines(), *self._brief_notes(), *closing]
        return "\n".join([*wrapped([title]), *stage_table(self._rows), *wrapped(sentences)])

    def __repr__(self) -> str:
        return self.describe()

    def _step(self, step: Step) -> dict[str, Any]:
        reuse, facts = self._made.reuse, step.model_dump(exclude={"settings", "keyed_by", "adopt_only"})
        facts |= {"id": step.id, "action": reuse.action(step), "reused": step.id in reuse.certain}
        facts |= {"reused_unless_changed": reuse.unless_changed.get(step.id, [])}
        return facts | {"correction": self._corrected.get(step.id)}

    @property
    def _unresolved(self) -> list[str]:
        return [f"{hub}@{revision}" for _, hub, revision in sorted(self._made.unresolved)]

    @property
    def _examples(self) -> dict[str, int]:
        return {name: task.worked_examples for name, task in self._made.recipe.eval.every_task if task.worked_examples}

    @cached_property
    def _rows(self) -> list[StageRow]:
        made, recipe = self._made, self._made.recipe.dump(exclude_none=True)
        gpus = gpus_by_step(self._jobs)
        done, rows = made.store.finished(step for step in made.wanted if step.id in made.reuse.finished), []
        for name, steps in steps_by_stage(made.wanted, recipe).items():
            rows.append(row := measured_row(name, steps, recipe, made.store, done))
            if pending := [step for step in steps if step.id not in made.reuse.certain]:
                row.hours = sum(self._costs.hours.get(step.id, 0) for step in pending) or None
            if trained := [each for each in self._costs.training if each.stage in {step.stage for step in pending}]:
                row.tokens = sum(each.tokens or 0 for each in trained) or None
                row.devices, row.memory_gib = trained[0].devices, max(each.peak_memory_gib for each in trained)
            elif pending and not row.tokens:
                row.devices = max(gpus.get(step.id, 0) for step in pending) or None
            row.verdict = self._verdict(steps, pending, done)
        return rows

    def _verdict(self, steps: list[Step], pending: list[Step], done: dict[str, Any]) -> str:
        """Say what would happen to the stage's model, and how its gate went if that is known."""
        if not pending:
            gate = next((done[step.id] for step in steps if step.kind == "gate" and step.id in done), None)
            overridden = gate and self._run.override_of(gate)
            return "reuse" + (f": {'overridden' if overridden else gate.result['verdict']}" if gate else "")
        making = [step for step in pending if kind_of(step.kind).protected or step.kind == "tiny_base"]
        actions = {self._made.reuse.action(step) for step in making}
        if len(actions) == 1 and "run" not in actions:
            return actions.pop()
        untouched = all(step in pending for step in steps if not step.fetches)
        return "run" if making or untouched else "evaluate"

    def _total_lines(self) -> Iterator[str]:
        totals, unknown = self._costs.totals, self._costs.unknown
        if totals["hours"]:
            billed = f" and {figure(totals['gpu_hours'])} GPU-hours" if totals["gpu_hours"] else ""
            second = totals["second_look_gpu_hours"]
            more = f", and up to {figure(second)} more if gates take second looks" if second else ""
            hours = f"{figure(totals['hours'])} hours" if totals["hours"] > 2 else duration(3600 * totals["hours"])
            yield f"Total: about {hours}{billed}{more}."
            if unknown:
                yield f"That leaves out {', '.join(unknown)}, whose size is not known yet."
        if self._jobs:
            waits = f", with {totals['queue_waits']:g} waits in the queue, as time limits end some"
            idle = (
                f" {totals['idle_gpu_hours'] / totals['gpu_hours']:.1%} of the GPU-hours are idle."
                if totals["hours"] and totals["gpu_hours"]
                else ""
            )
            yield f"{counted(len(self._jobs), 'Slurm job')}{waits * (totals['queue_waits'] > len(self._jobs))}.{idle}"

    def _brief_notes(self) -> Iterator[str]:
        disk = self._disk
        sizes = f"Disk: about {size_text(disk.results)} more, and {size_text(disk.peak)} at the peak. " * bool(
            disk.peak
        )
        yield f"{sizes}--verbose shows every step."
        for reason in dict.fromkeys(self._corrected.values()):
            if reason != INPUT_CORRECTED:
                yield f"Some finished steps are computed again after a correction, since {reason}."

    def _details(self) -> Iterator[str]:
        made, costs = self._made, self._costs
        rows = [[step.name, step.key[:12], made.reuse.action(step)] for step in made.wanted]
        yield as_text(table(["step", "key", "action"], rows))
        yield from reuse_lines(made.wanted, made.reuse, self._corrected, bool(self._runtime.site.cluster))
        if self._jobs:
            yield as_text(planned_jobs_table(self._jobs))
        if costs.training:
            yield as_text(estimates_table(list(map(asdict, costs.training))))
        yield from layout_lines(costs.training)
        if costs.evaluation:
            yield as_text(evaluation_table(list(map(asdict, costs.evaluation))))
        yield from filter(None, [examples_line(self._examples), self._disk.summary])
        if self._unresolved:
            yield f"Keys are provisional until `run` looks up the revision of {', '.join(self._unresolved)}."


def as_names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def plan_recipe(
    runtime: Runtime, recipe: Recipe, until: str | None, rerun: str | Sequence[str], smoke: bool, online: bool = False
) -> planning.Plan:
    made = plan_on(runtime, recipe.checked, until, as_names(rerun), smoke, online=online)
    made.warnings[:0] = recipe.notices
    return made


def plan(
    recipe: Recipe | str | Path,
    *,
    site: str | Path | None = None,
    workdir: str | Path | None = None,
    account: str | None = None,
    flavor: str | None = None,
    until: str | None = None,
    rerun: str | Sequence[str] = (),
    smoke: bool = False,
    dev: bool = False,
) -> Plan:
    """Check a recipe, and say what a run would compute and reuse. The options are those of `posttrain plan`."""
    recipe = recipe if isinstance(recipe, Recipe) else load(recipe)
    where = open_site(site, workdir, recipe.sets, account, flavor, needs=())
    runtime = expected_runtime(where, dev, image_names(recipe.checked))
    return Plan(plan_recipe(runtime, recipe, until, rerun, smoke), runtime)
