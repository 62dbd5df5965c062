"""The `environment` reward is the score that an episode's tools gave it, such as a class's or a sandbox's."""

from posttrain.data.normalise import Row
from posttrain.recipe.rewards import Reward
from posttrain.rewards.base import Grader, Group, NoVerdictError, ScoreOrError
from posttrain.utils.errors import RowError


class Implementation(Grader[Reward]):
    audit = "skip"  # It scores an episode, not a text.

    def is_intended_for(self, row: Row) -> bool:
        return "environment" in row

    def check(self, row: Row) -> None:
        if not self.is_intended_for(row):
            raise RowError("none of its tools has a reward")

    def score_groups(self, groups: list[Group]) -> list[list[ScoreOrError]]:
        earned = [[reply.earned for reply in group.replies] for group in groups]
        return [[each if isinstance(each, float) else NoVerdictError(each) for each in group] for group in earned]
