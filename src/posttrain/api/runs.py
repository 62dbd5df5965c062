"""A run is started from a recipe, or opened by its name. Its results are read from the work folder when asked for."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from posttrain.api.plans import as_names, plan_recipe
from posttrain.api.recipes import Recipe, load
from posttrain.api.tables import Table
from posttrain.launch import gguf, lookup, slurm
from posttrain.launch.chat import ask
from posttrain.launch.progress import console, warn
from posttrain.launch.publish import ExportedModel
from posttrain.launch.runtime import image_names, open_runtime
from posttrain.launch.start import check_addresses, run_plan
from posttrain.recipe.branching import stage_of_trial
from posttrain.recipe.site import Site
from posttrain.recipe.tasks import task_of
from posttrain.report.comparison import compare_run
from posttrain.report.evaluations import find_model
from posttrain.report.metrics import read_metrics
from posttrain.report.overview import status_overview
from posttrain.report.page.write import write_report
from posttrain.report.stages import status_rows
from posttrain.report.status import outcome_lines, override_lines
from posttrain.store import runs
from posttrain.store.kinds import kind_of
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import expand_home

FORMATS = ("safetensors", "gguf")


class Run:
    """`run` and `open_run` make one. Printed, it is what `posttrain status` shows."""

    def __init__(self, stored: runs.Run, site: Site, wanted: Sequence[Step] = ()) -> None:
        self.stored, self.site, self._wanted = stored, site, list(wanted)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def folder(self) -> Path:
        return self.stored.folder

    @property
    def state(self) -> str:
        """Return queued, running, done, failed, stopped by a gate, cancelled or unfinished."""
        return str(lookup.current_status(self.stored)["state"])

    @property
    def model(self) -> Path:
        """Return the folder of the latest model, which transformers and vLLM load as it is."""
        return lookup.find_model_folder(str(self.folder), self.site)[0]

    def status(self) -> dict[str, Any]:
        """Return all that `posttrain status --json` prints."""
        status = lookup.current_status(self.stored)
        return status | {"stages": list(map(asdict, status_rows(self.stored, status)))}

    def stages(self) -> Table:
        return Table(self.status()["stages"])

    def scores(self) -> Table:
        """Return a row for each score of each model. A `mean` is a share from 0 to 1."""
        return Table(
            {"stage": stage, "task": name} | {key: score.get(key) for key in ("mean", "items", "prompt", "truncated")}
            for stage, scores in lookup.current_status(self.stored)["scores"].items()
            for name, score in scores.items()
        )

    def metrics(self, stage: str | None = None) -> Table:
        """Return a row for each update of a stage or of all stages, also while they train."""
        steps = self.stored.read_lock().steps
        done, trained = self.stored.store.finished(steps), [step for step in steps if kind_of(step.kind).curves]
        chosen = [step for step in trained if stage in (None, step.stage, stage_of_trial(step.stage))]
        if stage and not chosen:
            raise InputError(f"No stage '{stage}' trains. {suggest(stage, [step.stage for step in trained])}")
        lines = ((step, read_metrics(self.stored.store, step, step.id in done)) for step in chosen)
        return Table({"stage": step.stage} | line for step, own in lines for line in own)

    def replies(self, stage: str | None = None, task: str | None = None) -> Table:
        """Return each evaluated item with its prompt, reply and score. By default they are the latest model's."""
        finished = [each for each in find_model(self.stored, stage).evaluations if each.finished]
        if not finished:
            raise InputError(f"{stage} is not evaluated yet.")
        rows = [row for evaluation in finished for row in evaluation.replies()]
        names = dict.fromkeys(row["task"] for row in rows)
        if task and not any(task in (name, task_of(name)) for name in names):
            raise InputError(f"There is no task '{task}'. {suggest(task, names)}")
        return Table(row for row in rows if task in (None, row["task"], task_of(row["task"])))

    def chat(self, prompt: str, *, system: str | None = None, thinking: bool = False, max_new_tokens: int = 512) -> str:
        """Return the latest model's greedy reply. Each call loads the model, so serve it for many."""
        options = {"prompt": prompt, "system": system, "thinking": thinking, "max_new_tokens": max_new_tokens}
        return ask(self.model, self.site, options | {"temperature": 0})

    def wait(self) -> "Run":
        """Follow the run's Slurm jobs to their end, and raise the error that stopped them, if any did."""
        slurm.wait(self.stored)
        submitted = {id for each in slurm.relevant_jobs(self.stored) for id in each.job.step_ids}
        steps = self._wanted or [step for step in self.stored.read_lock().steps if step.id in submitted]
        slurm.raise_failure(self.stored, steps)
        return self

    def report(self, out: str | Path | None = None) -> Path:
        """Write the HTML report, by default into the run's folder."""
        return write_report(self.stored, lookup.current_status(self.stored), expand_home(out) if out else None)

    def export(
        self,
        out: str | Path,
        *,
        format: str = "safetensors",
        llama_cpp: str | Path | None = None,
    ) -> Path:
        """Copy the exported model with its card to a new folder, or with the format `gguf` convert it."""
        if format not in FORMATS:
            raise InputError(f"There is no format '{format}'. {suggest(format, FORMATS)}")
        exported, folder = ExportedModel.of(self.stored), expand_home(out)
        if format == "gguf":
            gguf.export_gguf(exported, self.name, folder, llama_cpp, self.site)
        else:
            exported.copy_to(folder, lambda name: console.print(f"Copying {name}"))
        warn(*exported.warnings)
        return folder

    def __repr__(self) -> str:
        status, compared = lookup.current_status(self.stored), compare_run(self.stored)
        closing = [*override_lines(status), *([compared["conclusion"]] if compared else [])]
        closing += outcome_lines(status, bool(compared))
        return status_overview(status, status_rows(self.stored, status), closing)


def run(
    recipe: Recipe | str | Path,
    *,
    site: str | Path | None = None,
    workdir: str | Path | None = None,
    account: str | None = None,
    flavor: str | None = None,
    until: str | None = None,
    rerun: str | Sequence[str] = (),
    override: str | Sequence[str] = (),
    reason: str = "",
    smoke: bool = False,
    dev: bool = False,
    wait: bool = False,
) -> Run:
    """Run a recipe here, or submit it to Slurm. The options are those of `posttrain run`.

    A gate that stops it raises `GateError`, and `open_run` then gives the results so far.
    """
    check_addresses()
    recipe = recipe if isinstance(recipe, Recipe) else load(recipe)
    where = lookup.open_site(site, workdir, recipe.sets, account, flavor)
    runtime = open_runtime(where, dev, image_names(recipe.checked))
    made = plan_recipe(runtime, recipe, until, rerun, smoke, online=True)
    return Run(run_plan(made, runtime, as_names(override), reason, wait), where, made.wanted)


def open_run(
    name: str | Path | None = None,
    *,
    site: str | Path | None = None,
    workdir: str | Path | None = None,
    account: str | None = None,
) -> Run:
    """Open a run by its name, folder or recipe file. By default it is the one that was started last."""
    stored = lookup.find_run(str(name) if name else None, site, workdir, account)
    return Run(stored, lookup.open_site(site, stored.store.workdir, account=account, needs=()))
