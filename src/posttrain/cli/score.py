from typing import Annotated

from typer import Argument, Option

from posttrain.cli import common
from posttrain.launch.runtime import open_runtime
from posttrain.recipe.load import load_rewards, load_source
from posttrain.recipe.rewards import Judge


def score(
    file: Annotated[str, Argument(help="Rows with `completion` and the reward's own fields.")],
    reward: Annotated[list[str], Option(help="A name, file.py:function, or a mapping as in a recipe. Repeatable.")],
    repeated: common.SourceOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Score replies as training would. Prints a line for each row, with null where there is no verdict."""
    source, rewards = load_source(file, repeated or []), load_rewards(reward)
    reads = common.files_read(source, rewards)
    runtime = open_runtime(common.open_site(site, workdir, account=account), names=["train"])
    runtime = runtime.passing(each.key_variable for each in rewards if isinstance(each, Judge))
    runtime.hand_over("score", {"source": source.dump(), "rewards": [each.dump() for each in rewards]}, reads)
