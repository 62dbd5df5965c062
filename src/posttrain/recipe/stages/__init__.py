"""This package defines the kinds of training stage.

A new kind is one module here, named after the kind, whose `KIND` is a subclass of `Sft`, `Dpo` or `Grpo`. It declares
what the rest of the package needs to know by overriding the attributes of `Stage`. Its loss is in the module of the
same name in `train/algorithms`.
"""

from typing import Any

from posttrain.recipe.stages.base import CONTINUED, BaseStage, DataStage, Stage
from posttrain.recipe.stages.dpo import Dpo
from posttrain.recipe.stages.grpo import Grpo
from posttrain.recipe.stages.sft import Sft
from posttrain.utils.imports import submodules

__all__ = ["CONTINUED", "STAGE_KINDS", "BaseStage", "DataStage", "Dpo", "Grpo", "Sft", "Stage", "read_stage"]

STAGE_KINDS: dict[str, type[Stage]] = {
    name: module.KIND for name, module in submodules(__name__).items() if hasattr(module, "KIND")
}


def read_stage(settings: dict[str, Any]) -> Stage:
    """Validate the settings of a stage as a step stores them."""
    return STAGE_KINDS[settings["kind"]].model_validate(settings)
