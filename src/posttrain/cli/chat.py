from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from posttrain.cli import common
from posttrain.errors import InputError
from posttrain.launch.runtime import open_runtime
from posttrain.model.folder import model_files
from posttrain.report.status import run_status


def chat(
    model: Annotated[str, Argument(help="A model folder, or a run's name for its latest model.")],
    prompt: Annotated[str | None, Option(help="Asks this alone. Otherwise each line of input is a turn.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Lets the model reason first.")] = False,
    max_new_tokens: Annotated[int, Option(min=1)] = 512,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Talk to a model."""
    where = common.open_site(site, workdir, account=account)
    if not Path(model).is_dir() and (Path(where.workdir) / "runs" / model / "run.lock").is_file():
        model = run_status(common.find_run(model, site, workdir, account))["model"]
        if model is None:
            raise InputError("That run has no model yet.")
    folder = Path(model).resolve()
    reads = [str(folder), *(str(path.resolve()) for path in model_files(folder) if path.is_symlink())]
    options = {"prompt": prompt, "system": system, "thinking": thinking, "temperature": temperature}
    request = options | {"folder": str(folder), "max_new_tokens": max_new_tokens}
    open_runtime(where, names=["train"]).hand_over("chat", request, reads)
