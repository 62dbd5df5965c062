"""These functions find the site, the run or the model that a user names."""

import os
from pathlib import Path
from typing import Any

from posttrain.launch.progress import console
from posttrain.launch.slurm import SlurmUnavailableError, ended_jobs, relevant_jobs
from posttrain.recipe.load import ACCOUNT, detect_site, load_recipe, load_site
from posttrain.recipe.site import FLAVORS, Site
from posttrain.report.evaluations import find_model
from posttrain.report.status import run_status
from posttrain.sizing.dims import model_files
from posttrain.store.results import Store
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError, suggest
from posttrain.utils.files import expand_home


def open_site(
    name: str | Path | None,
    workdir: str | Path | None,
    sets: list[str] | None = None,
    account: str | None = None,
    flavor: str | None = None,
    registry: str | None = None,
    needs: tuple[str, ...] = ("workdir", "image_dir"),
) -> Site:
    """Load the site with the command's options. `needs` names the folders that the command cannot do without."""
    given = os.environ.get
    account = account or given("POSTTRAIN_ACCOUNT") or given("SBATCH_ACCOUNT") or None
    options = {
        "workdir": str(workdir or given("POSTTRAIN_WORKDIR", "")) or None,
        "account": account,
        "registry": registry,
    }
    site = load_site(str(name or given("POSTTRAIN_SITE") or detect_site()), sets or [], options)
    if flavor:
        if flavor not in FLAVORS:
            raise InputError(f"There is no flavour '{flavor}'. {suggest(flavor, FLAVORS)}")
        site = site.model_copy(update={"images": dict.fromkeys(site.images, flavor)})
    require_account(site, needs)
    if Path(site.workdir).exists() and not Path(site.workdir).is_dir():
        raise InputError(f"The work folder {site.workdir} is a file. Choose another with --workdir.")
    return site


def require_account(site: Site, needs: tuple[str, ...]) -> None:
    if any(ACCOUNT in getattr(site, key) for key in needs):
        raise InputError(
            f"The site '{site.name}' needs your account. Give ACCOUNT= or --account, or export SBATCH_ACCOUNT."
        )


def _run_name(word: str) -> str:
    """A recipe's file stands for its run."""
    return load_recipe(word).name if word.endswith((".yaml", ".yml")) and Path(word).is_file() else word


def find_run(name: str | None, site: str | Path | None, workdir: str | Path | None, account: str | None) -> Run:
    name = name and _run_name(name)
    by_folder = name and (Path(name) / "run.lock").is_file()
    where = open_site(site, workdir, account=account, needs=() if by_folder else ("workdir",))
    return Run.find(Store(Path(where.workdir)), name)


def current_status(run: Run) -> dict[str, Any]:
    try:
        return run_status(run, relevant_jobs(run, history=True, retry=False))
    except (SlurmUnavailableError, InputError) as error:
        state = run_status(run, ended_jobs(run))
        console.print(f"Warning: this shows only the jobs that ran to their end. {error}", style="yellow")
        return state


def find_model_folder(word: str, site: Site) -> tuple[Path, Run | None]:
    """Find a model folder, a run's latest model or `RUN:STAGE`. Return it with its run, if a run was named."""
    path, (name, colon, stage) = expand_home(word), word.rpartition(":")
    if path.is_dir() and not (path / "run.lock").is_file():
        return path.resolve(), None
    name, stage = (name, stage) if colon and not path.exists() else (word, "")
    if "/" in name and not expand_home(name).exists():
        model_files(path.resolve())  # This raises an error that says what is wrong with it.
    run = Run.find(Store(Path(site.workdir)), _run_name(name))
    model = find_model(run, stage) if stage else None
    if not (folder := model.made and model.folder if model else run_status(run)["model"]):
        raise InputError(f"That run has no model{f' of {stage}' * bool(stage)} yet.")
    return Path(folder).resolve(), run


def model_reads(folder: Path) -> list[str]:
    """List what an image must have bound to read a model. In the Hub's cache, each file is a link to elsewhere."""
    return [str(folder), *(str(path.resolve()) for path in model_files(folder) if path.is_symlink())]
