"""Load, change, plan and run recipes from Python, and read the results as tables. docs/python.md is the manual."""

from posttrain.api.plans import Plan, plan
from posttrain.api.recipes import Recipe, load
from posttrain.api.runs import Run, open_run, run
from posttrain.api.tables import Table
from posttrain.utils.errors import GateError, InputError, PosttrainError, StepError

__all__ = [
    "GateError",
    "InputError",
    "Plan",
    "PosttrainError",
    "Recipe",
    "Run",
    "StepError",
    "Table",
    "load",
    "open_run",
    "plan",
    "run",
]
