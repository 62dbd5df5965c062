"""These functions open a step's rewards and tools from the store. They load no torch, which `prepare` never needs."""

from collections.abc import Sequence
from itertools import count

from posttrain.chat.render import Renderer
from posttrain.recipe.paths import PathMark, map_paths, numbered_name, paths_of
from posttrain.recipe.rewards import Reward
from posttrain.recipe.tools import FunctionTool, SandboxTool, Search, Tool
from posttrain.rewards.scorer import Scorer
from posttrain.tools.toolbox import Toolbox
from posttrain.utils.errors import InputError
from posttrain.worker.context import Context


def _with_stored_paths(context: Context, name: str, reward: Reward) -> Reward:
    """Point a reward at the store's copies of what it names, which are what the step's key hashes."""
    names = (numbered_name(name, number) for number in count())

    def stored(path: str, mark: PathMark) -> str:
        own = next(names)
        folders = {"model": context.inputs[own] / "model", "documents": context.inputs[own]}
        return str(folders.get(mark.content) or context.file(own))

    return reward.model_validate(map_paths(reward.dump(), type(reward), stored)) if paths_of(reward) else reward


def open_scorer(context: Context, rewards: Sequence[Reward], task: str = "") -> Scorer:
    """Open a step's rewards. A judge's verdicts are kept with the step's checkpoints, so they outlast a requeue."""
    stored = [_with_stored_paths(context, f"reward/{task or number}", reward) for number, reward in enumerate(rewards)]
    return Scorer(stored, context.work.scratch / "judges" / task)


def open_toolbox(
    context: Context, tools: Sequence[Tool], rewards: Sequence[Reward], renderer: Renderer, task: str = ""
) -> Toolbox:
    renderer.check_tool_use()
    files = {i: context.file(f"tool/{task}/{i}") for i, tool in enumerate(tools) if isinstance(tool, FunctionTool)}
    files |= {
        i: context.inputs[f"tool/{task}/{i}"] for i, tool in enumerate(tools) if isinstance(tool, Search | SandboxTool)
    }
    toolbox, scored = (
        Toolbox(tools, files, evaluating=bool(task)),
        any(reward.kind == "environment" for reward in rewards),
    )
    if toolbox.has_reward and not scored:
        raise InputError("One of the tools has a reward that nothing reads. Add the reward `environment`.")
    if scored and not toolbox.has_reward:
        raise InputError(
            "No tool has a reward, as a class with a `reward` method would, so name another reward, such as math."
        )
    return toolbox
