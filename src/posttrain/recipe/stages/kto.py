"""Define the settings of KTO, which learns preferences from single replies that are marked as good or bad."""

from typing import Any, Self

from pydantic import model_validator

from posttrain.recipe.common import Positive, RowKind
from posttrain.recipe.stages.base import Stage


class Kto(Stage):
    """Good replies become more likely than under the parent, and bad ones less, each with a saturating gain."""

    revision = 1
    default_rate = 1e-6
    chosen_by = "val_accuracy"
    curves = ("loss", "accuracy", "margin", "kl", "learning_rate")
    max_row_factor = 2  # The reference scores a prompt's own reply and another's in one row.

    beta: Positive = 0.1
    """The loss's scale. With a higher one, the gain from moving away from the parent saturates sooner."""
    desirable_weight: Positive | None = None
    """The weight of a good reply's loss. By default the rarer label is weighted up until both count alike in all. If
    only the other weight is given, this is 1."""
    undesirable_weight: Positive | None = None
    """The weight of a bad reply's loss. By default it is chosen as `desirable_weight` is."""

    @model_validator(mode="after")
    def _has_no_prefixes(self) -> Self:
        if self.has_prefixes:
            raise ValueError("`prefixes` are for SFT and GRPO")
        return self

    def label_weights(self, desirable: int, undesirable: int) -> dict[bool, float]:
        """Return the weights of good and of bad replies, given how many there are of each."""
        if self.desirable_weight or self.undesirable_weight or not (desirable and undesirable):
            return {True: self.desirable_weight or 1, False: self.undesirable_weight or 1}
        return {True: max(1, undesirable / desirable), False: max(1, desirable / undesirable)}

    @property
    def rows(self) -> RowKind:
        return "feedback"

    @property
    def preliminary_steps(self) -> dict[str, set[str]]:
        return {"reference": {"batch_size", "steps", "epochs", "quantize"}}

    @property
    def metrics(self) -> set[str]:
        return {"loss", "accuracy", "margin", "kl"}

    @property
    def card_settings(self) -> dict[str, Any]:
        return self.dump(include={"beta", "desirable_weight", "undesirable_weight"}, exclude_none=True)


KIND = Kto
