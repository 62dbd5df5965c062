"""These commands set results side by side: `compare` and `reproduce`."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from posttrain.cli import common
from posttrain.launch import lookup, reproduce
from posttrain.launch.comparison import ComparedModel, ComparisonRunner
from posttrain.launch.progress import console
from posttrain.launch.runtime import Runtime
from posttrain.launch.start import launch, start
from posttrain.recipe.common import HUB_ID
from posttrain.report.comparison import compare_evaluations, pair_tables
from posttrain.report.evaluations import EXPORT, RunModel, find_model, models_of
from posttrain.report.reproduction_diff import DIFFERENT, compare_runs
from posttrain.report.settings_diff import differing_settings, settings_table
from posttrain.report.status import run_status
from posttrain.report.tables import table
from posttrain.sizing.dims import model_files
from posttrain.store.checkpoints import checkpoint_update
from posttrain.store.results import Store
from posttrain.store.runs import Run, RunLock, read_lock
from posttrain.store.spec import Image
from posttrain.utils.errors import GateError, InputError, StepError
from posttrain.utils.files import expand_home, hash_json, write_json

FindRun = Callable[[str], Run]


def compare(
    models: Annotated[
        list[str], Argument(metavar="A B...", help="Runs, RUN:STAGE, RUN:STAGE@N, model folders or Hub ids.")
    ],
    suite: Annotated[list[str] | None, Option(help="Scores all on a shipped suite, such as maths. Repeatable.")] = None,
    full: Annotated[bool, Option("--full", help="The suites' release size.")] = False,
    repeated: common.SetOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    wait: common.WaitOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Say which model or run is better, by task and overall. A model without scores is evaluated first."""
    if len(models) < 2:
        raise InputError("Name two or more models or runs, as in `posttrain compare RUN:base RUN`.")
    open_site = partial(lookup.open_site, site, workdir, repeated, account, flavor)
    runner = ComparisonRunner(suite or [], full, repeated or [], open_site, wait)
    find_run = partial(lookup.find_run, site=site, workdir=Path(open_site(needs=()).workdir), account=account)
    found = [_find(word, find_run) for word in models]
    named = _named(models, found)
    evaluations = runner.evaluate(named)
    if waiting := [name for name, each in evaluations.items() if not each.finished]:
        names = ", ".join(waiting)
        hint = f"Submitted the evaluation of {names}. Run this command again when it is done, or add --wait."
        print(json.dumps({"waiting": waiting}) if as_json else hint)
        return
    result = compare_evaluations(evaluations, [*dict.fromkeys(_notices(named))])
    result["settings"] = differing_settings({name: each for name, each in named.items() if isinstance(each, RunModel)})
    if as_json:
        print(json.dumps(result, indent=1))
        return
    common.output.print(*[settings_table(result["settings"])] if result["settings"] else [], *pair_tables(result))
    print(*result["notices"], result["conclusion"], sep="\n")


def _find(word: str, find_run: FindRun) -> ComparedModel:
    path = Path(os.path.abspath(expand_home(word)))  # noqa: PTH100  A run's links would lead away from it.
    run, colon, stage = word.rpartition(":")
    if colon and run and not path.exists():
        return _in_run(find_run(run), stage)
    if not word or (path.is_file() and path.suffix not in (".yaml", ".yml")):
        raise InputError(f"'{word}' is no run, recipe or model folder. For a model, name the folder that holds it.")
    if model := _in_run_folder(path, find_run):
        return model
    if (path / "config.json").is_file():
        return str(path)
    if path.is_file() or "/" not in word:
        return _in_run(find_run(word), None)
    if path.exists() or not HUB_ID.fullmatch(word):
        model_files(path)  # This raises an error that says what is wrong with it.
    return word


def _in_run_folder(path: Path, find_run: FindRun) -> RunModel | None:
    """Find the model if the path is a run's folder, a stage's, its model's or a checkpoint's."""
    if (path / "run.lock").is_file() and not (path / "config.json").is_file():
        return _in_run(find_run(str(path)), None)
    top = next((each for each in path.parents[:3] if (each / "run.lock").is_file()), None)
    if top is None or top.resolve().parent.name != "runs":
        return None
    run, (stage, *rest) = find_run(str(top)), path.relative_to(top).parts
    if stage in models_of(run) and rest in ([], ["model"]):
        return _in_run(run, stage)
    if stage in models_of(run) and rest[0] == "checkpoints" and (update := checkpoint_update(rest[-1])) is not None:
        return _in_run(run, f"{stage}@{update}")
    return None


def _in_run(run: Run, stage: str | None) -> RunModel:
    if run.read_lock().smoke:
        raise InputError(f"'{run.name}' is a smoke run, whose scores and models mean nothing. Run it without --smoke.")
    return find_model(run, stage)


def _named(words: list[str], models: list[ComparedModel]) -> dict[str, ComparedModel]:
    """Name a run's model by its stage, and by its folder where two work folders hold runs of one name."""
    runs = {model.run for model in models if isinstance(model, RunModel)}
    namesakes = len({run.name for run in runs}) < len(runs)
    named: dict[str, ComparedModel] = {}
    for word, model in zip(words, models, strict=True):
        name = word
        if isinstance(model, RunModel):
            name = f"{model.run.folder if namesakes else model.run.name}:{model.name}"
        if name in named or model in named.values():
            raise InputError(f"{name} is named twice. A run's other models are RUN:base and RUN:STAGE.")
        named[name] = model
    return named


def _notices(models: dict[str, ComparedModel]) -> Iterator[str]:
    for name, model in models.items():
        if isinstance(model, RunModel):
            status = run_status(model.run)
            if status["state"] != "done" and model.name != EXPORT:
                yield f"The run '{model.run.name}' is not finished ({status['state']})."
            if status["gates"].get(model.name, {}).get("verdict") in ("fail", "overridden"):
                yield f"{name} failed its gate."
            if status["dev"]:
                yield f"The run '{model.run.name}' was made in dev mode, so no image holds its code."


def reproduce_run(
    run: Annotated[str | None, Argument(metavar="RUN", help="A run.lock, or a run. Default: the latest.")] = None,
    tag: Annotated[str | None, Option(help="Default: the images that the lock names.")] = None,
    recipe: Annotated[str | None, Option(help="A recipe that the image carries, in place of a lock's.")] = None,
    registry: common.RegistryOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    override: common.OverrideOption = None,
) -> None:
    """Compute a run afresh with the code in a tag's images, and compare each step."""
    sets = common.assignments(repeated, joined)
    where = lookup.open_site(site, workdir, sets, account, flavor, registry)
    original = _original(run, recipe, Store(Path(where.workdir)))
    runtime = Runtime(where, reproduce.images_for(where, tag, original))
    name = original.recipe["name"] if original else str(recipe)
    changes = [text for text in sets if not text.startswith("site.")]
    if recipe and changes:
        raise InputError("With --recipe, the image's recipe runs as it is, so --set takes only `site.` keys.")
    what = hash_json([recipe or (original and original.recipe), changes])
    folder = reproduce.reproduction_workdir(where, Path(name).name, runtime.images, what)
    asked = reproduce.recipe_from_lock(original, folder, changes) if original and not recipe else str(recipe)
    for warning in _warnings(original, reproduce.images_used(original), runtime) if original else []:
        console.print(f"Warning: {warning}", style="yellow")
    plan = reproduce.limit_to_original(reproduce.plan_in_image(runtime, folder, asked, original), original)
    again, stopped = Run(Store(folder), plan.recipe.name), None
    console.print(f"For `status`, `logs` and `cancel`, this run is {again.folder}")
    if original:
        start(replace(plan, wanted=[step for step in plan.wanted if step.fetches]), runtime, again)
        reproduce.refuse_changed_inputs(original, again.read_lock())
        plan = replace(plan, wanted=[step for step in plan.wanted if not step.fetches])
    try:
        launch(plan, runtime, again, override or [], "As in the run that this reproduces.", wait=True)
    except GateError as error:
        stopped = error
    common.print_results(again, run_status(again))
    rows = compare_runs(original, again) if original else []
    if rows:
        common.output.print(table(["step", "reproduced", ""], [list(row.values()) for row in rows]))
    if stopped and (not rows or any(row["detail"] == "not computed" for row in rows)):
        raise stopped
    write_json(folder / reproduce.REPORT, {"steps": rows})
    if different := [row["step"] for row in rows if row["verdict"] == DIFFERENT]:
        raise StepError(f"These steps came out different: {', '.join(different)}. The reproduction is {again.folder}.")
    if not rows:
        print(f"There was no earlier result to compare with. The run is {again.folder}.")


def _original(run: str | None, recipe: str | None, store: Store) -> RunLock | None:
    if run and Path(run).is_file():
        lock = read_lock(Path(run))
    elif recipe and not run:
        with suppress(InputError):
            return Run.find(store, recipe).read_lock()
        return None
    else:
        lock = Run.find(store, run).read_lock()
    if lock.smoke:
        raise InputError(f"'{lock.recipe['name']}' is a smoke run. Name the run to reproduce, or its lock.")
    return lock


def _warnings(original: RunLock, used: list[Image], runtime: Runtime) -> list[str]:
    found = ["The run was made in dev mode, with code that no image holds."] if original.dev else []
    if not used or not {image.sha256 for image in used} <= {image.sha256 for image in runtime.images.values()}:
        found.append("The run was not made wholly in these images, so results may differ.")
    return found
