"""The command `generate` makes a file of data from a model's replies. It runs a recipe of one stage."""

import filecmp
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from posttrain import api
from posttrain.cli import common
from posttrain.cli.run import with_outcome
from posttrain.launch import lookup
from posttrain.launch.runtime import image_names, open_runtime
from posttrain.launch.start import plan_on, run_plan
from posttrain.recipe.generate import DATA_FILE, GENERATE
from posttrain.recipe.load import load_generation
from posttrain.utils.errors import InputError
from posttrain.utils.files import expand_home


def generate(
    model: Annotated[str, Argument(help="A model folder or a Hub id.")],
    file: Annotated[str, Argument(help="The prompts, as a data file, folder or glob.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file for the rows.")],
    reward: Annotated[list[str] | None, Option(help="Keeps the replies that pass it. Repeatable.")] = None,
    group_size: Annotated[int | None, Option(min=1, help="Replies to each prompt. Default: 1.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: 1024, or 16384 with --thinking.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. Default: 1.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Lets the model reason first.")] = False,
    repeated: common.SetOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    wait: common.WaitOption = False,
) -> None:
    """Sample replies from any model, and write those that pass as data. Run again, it resumes."""
    out, where = expand_home(out).absolute(), lookup.open_site(site, workdir, repeated, account, flavor)
    if out.suffix != ".jsonl" or out.is_dir():
        raise InputError(f"--out: the rows are JSON Lines, so name a file that ends in .jsonl, and not {out.name}.")
    stage = {"data": file, "group_size": group_size, "max_new_tokens": max_new_tokens, "temperature": temperature}
    recipe = load_generation(model, out.stem, stage | {"thinking": thinking}, reward or [], repeated or [])
    runtime = open_runtime(where, names=image_names(recipe))
    plan = plan_on(runtime, recipe, None, None, False, online=True)
    step = next(step for step in plan.steps if step.kind == GENERATE)
    made = plan.store.folder(step.id) / DATA_FILE
    _refuse_to_replace(out, made)
    out.parent.mkdir(parents=True, exist_ok=True)
    with_outcome(lambda: api.Run(run_plan(plan, runtime, [], "", wait), where))
    if not plan.store.is_current(step):
        print(f"Once the job has ended, the same command writes {out}.")
        return
    _refuse_to_replace(out, made)
    shutil.copyfile(made, partial := out.with_name(f".{out.name}.partial"))
    partial.replace(out)
    print(f"Data: {out}")


def _refuse_to_replace(out: Path, made: Path) -> None:
    if out.exists() and not (made.exists() and filecmp.cmp(out, made, shallow=False)):
        raise InputError(f"{out} exists, and holds other rows than this command gives. Move it, or name another file.")
