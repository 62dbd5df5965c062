"""The rewards of a step, with the files that the store holds for them."""

from collections.abc import Sequence

from posttrain.recipe.rewards import Function, Reward
from posttrain.rewards.scorer import Scorer
from posttrain.steps.context import Context


def open_scorer(context: Context, rewards: Sequence[Reward], task: str = "") -> Scorer:
    """A judge's verdicts are kept with the step's checkpoints, so they outlast a requeue."""
    stored = [
        reward.model_copy(update={"path": str(context.file(f"reward/{task or number}"))})
        if isinstance(reward, Function)
        else reward
        for number, reward in enumerate(rewards)
    ]
    return Scorer(stored, context.work.scratch / "judges" / task)
