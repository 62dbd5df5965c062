"""Length: 1 within the bounds, falling evenly to 0 at no length and at twice the maximum."""

from posttrain.chat.think import Reply
from posttrain.data.normalise import Row
from posttrain.recipe.rewards import Length
from posttrain.rewards.base import Grader

DEFAULT_MAX = 300


class Implementation(Grader[Length]):
    decides = False

    def score(self, reply: Reply, row: Row) -> float:
        least, most = self.settings.min, self.settings.max or (None if self.settings.min else DEFAULT_MAX)
        length = len(reply.answer.split() if self.settings.unit == "words" else reply.answer.strip())
        if length < least:
            return length / least
        return max(0, min(1, 2 - length / most)) if most else 1
