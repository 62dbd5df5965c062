"""These commands look after existing runs: `status`, `logs`, `report`, `cancel` and `clean`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from posttrain import api
from posttrain.cli import common
from posttrain.launch import lookup
from posttrain.launch.slurm import cancel_run, job_states
from posttrain.report.card import is_smoke
from posttrain.report.status import override_lines
from posttrain.report.tables import checks_table, jobs_table, steps_table, table
from posttrain.store import coordination, retention
from posttrain.store.results import Store
from posttrain.store.retention import copied_from
from posttrain.store.runs import CLEANING_LOCK, Run, runs_in
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import remove, size_text


def status(
    run: common.RunArgument = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    gates: Annotated[bool, Option("--gates", help="Also shows every comparison that the gates made.")] = False,
    verbose: common.VerboseOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Show a run's stages, scores and gates."""
    found = api.open_run(run, site=site, workdir=workdir, account=account)
    if as_json:
        print(json.dumps(found.status(), indent=1))
        return
    if verbose:
        _print_steps(found)
    else:
        print(found)
    if gates:
        common.output.print(checks_table(found.status()))


def _print_steps(run: api.Run) -> None:
    state = run.status()
    print(f"Run '{state['name']}': {state['state']}")
    common.output.print(steps_table(state), *[jobs_table(state)] if state["jobs"] else [])
    for line in override_lines(state):
        print(line)
    common.print_results(run.stored, state)


def logs(
    run: common.RunArgument = None,
    step: Annotated[str | None, Argument(help="A stage or step. Default: the unfinished one, else all.")] = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Print the logs of a run's steps."""
    state = lookup.current_status(lookup.find_run(run, site, workdir, account))
    steps = state["steps"]
    names = list(dict.fromkeys(each[key] for each in steps for key in ("stage", "name")))
    if step and step not in names:
        raise InputError(f"The run has no stage or step '{step}'. {suggest(step, names)}")
    started = [each for each in steps if each["log"] and step in (None, each["name"], each["stage"])]
    unfinished = [each for each in started if each["state"] != "done" and not step]
    # A job's log has Slurm's own messages, and the output of all nodes but the first.
    ids = {each.get("job") for each in steps if step in (None, each["name"], each["stage"])}
    jobs = [job | {"name": f"job {job['id']}"} for job in state["jobs"] if job["log"] and job["id"] in ids]
    shown = (unfinished if unfinished or (jobs and not step) else started) + jobs
    if not shown:
        print("Nothing has started yet.")
    for each in shown:
        print(f"== {each['name']} ({each['state']}): {each['log']}")
        print(Path(each["log"]).read_text(errors="replace"), end="")


def report(
    run: common.RunArgument = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Default: report.html in the run's folder.")] = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Write a run's report as one HTML file, also while it runs or after it failed."""
    print(f"Report: {api.open_run(run, site=site, workdir=workdir, account=account).report(out)}")


def cancel(
    run: common.RunArgument = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Cancel a run's Slurm jobs. Finished steps and checkpoints stay, and `run` goes on from them."""
    found = lookup.find_run(run, site, workdir, account)
    if run is None:
        going = sorted({each.job.run for each in job_states(found, shared=True) if each.active})
        if going not in ([], [found.name]):
            raise InputError(f"Name the run to cancel. These have jobs: {', '.join(going)}.")
    if coordination.is_held(found.lock_file):
        raise InputError(f"A `posttrain run` is at work on '{found.name}'. Stop it with Ctrl-C first.")
    cancelled = cancel_run(found)
    print(f"Cancelled {len(cancelled)} jobs of '{found.name}'." if cancelled else f"'{found.name}' has no job left.")


def clean(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Runs or exports to give up.")] = None,
    yes: Annotated[bool, Option("--yes", help="Removes what is listed.")] = False,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """List what no run and no job needs. With --yes, remove it."""
    store = Store(Path(lookup.open_site(site, workdir, account=account, needs=("workdir",)).workdir))
    if not (store.workdir / "runs").is_dir():
        raise InputError(f"{store.workdir} is no work folder: it has no `runs`. Give --workdir.")
    with coordination.hold(store.lock(CLEANING_LOCK)):
        names, named = [run.name for run in runs_in(store)], dict.fromkeys(runs or [])
        exports = [path for path in retention.unclaimed_exports(store) if not is_smoke(path / "model")]
        if unknown := [name for name in named if name not in [*names, *(path.name for path in exports)]]:
            raise InputError(f"{store.workdir} holds no run named '{unknown[0]}'. {suggest(unknown[0], names)}")
        jobs = [each.job for each in job_states(Run(store, names[0]), shared=True) if each.active] if names else []
        spared = [path for path in exports if path.name not in named]
        found = retention.find_garbage(store, [Run(store, name) for name in named if name in names], jobs, spared)
        copies = {name: copied_from(Run(store, name)) for name in names if name not in named}
        doomed = retention.move_to_trash(found) if yes else []
    for path in doomed:
        remove(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    kept = {name: f"holds earlier models of the run '{origin}'" for name, origin in copies.items() if origin}
    kept |= {path.name: f"is a finished export that no run names, in {path / 'model'}" for path in spared}
    _print_garbage(found, kept, store, yes, as_json)


def _print_garbage(
    found: list[retention.Garbage], kept: dict[str, str], store: Store, removed: bool, as_json: bool
) -> None:
    total = sum(each.bytes for each in found)
    if as_json:
        listed = [vars(each) | {"path": str(each.path.relative_to(store.workdir))} for each in found]
        print(json.dumps({"removed": removed, "bytes": total, "folders": listed, "kept": kept}, indent=1))
        return
    if not found:
        print("There is nothing to free. `posttrain clean RUN` gives up a run.")
    else:
        rows = [[str(each.path.relative_to(store.workdir)), size_text(each.bytes), each.what] for each in found]
        common.output.print(table(["folder", "frees", ""], rows))
        print(f"Freed {size_text(total)}." if removed else f"With --yes, this would free {size_text(total)}.")
    for name, what in kept.items():
        print(f"{name} {what}. It stays until you give it up with `posttrain clean {name} --yes`.")
