"""An algorithm defines what a kind of stage trains on, and with which loss.

The module that has a kind's name holds its `ALGORITHM`. A kind without a module uses that of the kind it extends.
"""

from collections.abc import Callable
from typing import Any

from posttrain.recipe.stages import STAGE_KINDS
from posttrain.train.algorithms.base import Algorithm
from posttrain.train.context import TrainContext
from posttrain.utils.imports import submodules

# All are imported now, so that the steps that are forked later find them loaded.
ALGORITHMS: dict[type, Callable[[TrainContext], Algorithm[Any, Any]]] = {
    STAGE_KINDS[name]: module.ALGORITHM for name, module in submodules(__name__).items() if name in STAGE_KINDS
}


def algorithm_for(context: TrainContext) -> Algorithm[Any, Any]:
    return next(ALGORITHMS[kind] for kind in type(context.stage).__mro__ if kind in ALGORITHMS)(context)
