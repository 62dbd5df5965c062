"""These commands write, plan and run a recipe: `init`, `plan`, `run` and `eval`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from posttrain import api
from posttrain.cli import common
from posttrain.launch import lookup, slurm
from posttrain.launch.runtime import image_names, open_runtime
from posttrain.launch.start import plan_on, run_plan
from posttrain.recipe.load import load_evaluation
from posttrain.report.page.write import REPORT
from posttrain.report.status import run_status
from posttrain.store.results import Store
from posttrain.store.retention import copies_of
from posttrain.store.runs import Run
from posttrain.utils.errors import GateError, InputError

STARTER = Path(__file__).with_name("starter.yaml")


def init(file: Annotated[Path, Argument(help="Where to write it.")] = Path("recipe.yaml")) -> None:
    """Write a commented starter recipe."""
    target = file / "recipe.yaml" if file.is_dir() else file
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("x", encoding="utf-8") as recipe:
            recipe.write(STARTER.read_text(encoding="utf-8"))
    except FileExistsError:
        raise InputError(f"{target} exists already. Name another file.") from None
    print(f"Wrote {target}. Point its `data` at your files, then check it with `posttrain plan {target}`.")


def plan(
    recipe: common.RecipeArgument,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    until: common.UntilOption = None,
    rerun: common.RerunOption = None,
    smoke: common.SmokeOption = False,
    dev: common.DevOption = False,
    scripts: Annotated[Path | None, Option(metavar="DIR", help="Writes the job scripts there.")] = None,
    verbose: common.VerboseOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Check a recipe, and show what a run would compute and reuse. Needs no network."""
    loaded, where = api.Recipe(recipe, common.assignments(repeated, joined)), _where(site, workdir, account, flavor)
    made = api.plan(loaded, **where, until=until, rerun=rerun or [], smoke=smoke, dev=dev)
    if scripts:
        made.write_scripts(scripts)
    print(json.dumps(made.to_dict(), indent=1) if as_json else made.describe(verbose))


def _where(site: str | None, workdir: Path | None, account: str | None, flavor: str | None) -> dict[str, Any]:
    return {"site": site, "workdir": workdir, "account": account, "flavor": flavor}


def run(
    recipe: common.RecipeArgument,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    until: common.UntilOption = None,
    rerun: common.RerunOption = None,
    override: common.OverrideOption = None,
    reason: common.ReasonOption = "",
    smoke: common.SmokeOption = False,
    dev: common.DevOption = False,
    wait: common.WaitOption = False,
) -> None:
    """Run or submit a recipe. Run again, it reuses what is finished and resumes what is not."""
    loaded, where = api.Recipe(recipe, common.assignments(repeated, joined)), _where(site, workdir, account, flavor)
    options: dict[str, Any] = {"until": until, "rerun": rerun or [], "override": override or [], "reason": reason}
    with_outcome(lambda: api.run(loaded, **where, **options, smoke=smoke, dev=dev, wait=wait))


def with_outcome(start: Callable[[], api.Run]) -> None:
    """Start a run, and print its results, also if a gate stops it."""
    try:
        started = start()
    except GateError as error:
        if error.folder:
            _print_outcome(Run(Store(error.folder.parents[1]), error.folder.name))
        raise
    this = started.stored
    if started.site.cluster and any(each.active for each in slurm.relevant_jobs(this)):
        print(f"Submitted. `posttrain status {this.name}` follows it, and `posttrain cancel {this.name}` stops it.")
    else:
        _print_outcome(this)


def _print_outcome(this: Run) -> None:
    if copies := [copy.name for copy in copies_of(this)]:
        names = ", ".join(copies)
        print(f"Earlier models of this run are in {names}. See `posttrain compare {copies[-1]} {this.name}`.")
    if (report := this.folder / REPORT).exists():
        print(f"Report: {report}")
    common.print_results(this, run_status(this))


def evaluate(
    model: Annotated[str, Argument(help="A model folder or a Hub id.")],
    suite: Annotated[list[str] | None, Option(help="A shipped suite, such as maths. Repeatable.")] = None,
    full: Annotated[bool, Option("--full", help="The suites' release size.")] = False,
    repeated: common.SetOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    wait: common.WaitOption = False,
) -> None:
    """Score any model, on suites or on tasks such as --set 'eval.tasks.gsm8k={limit: 100}'."""
    where = lookup.open_site(site, workdir, repeated, account, flavor)
    named = str(Path(model).absolute()) if Path(model).is_dir() else model
    loaded = load_evaluation(named, suite or [], full, repeated or [])
    runtime = open_runtime(where, names=image_names(loaded))
    made = plan_on(runtime, loaded, None, None, False, online=True)
    with_outcome(lambda: api.Run(run_plan(made, runtime, [], "", wait), where))
