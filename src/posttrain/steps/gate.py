"""The verdict on one stage. It is published whatever it says."""

import json

from posttrain.evaluate.gate import EVAL, Check, Rules, check_metrics, judge
from posttrain.files import read_json, write_json
from posttrain.recipe.evaluation import Gates
from posttrain.steps.context import Context, Result
from posttrain.store.spec import FORMAT

GATE = "gate.json"


def run(context: Context) -> Result:
    settings = context.settings
    evals = {
        name.removeprefix("eval/"): read_json(folder / EVAL)["scores"]
        for name, folder in context.inputs.items()
        if name.startswith("eval/")
    }
    rules = Rules(Gates(**settings["gates"]), settings["comparisons"], settings["tolerances"], settings["floors"])
    inherited = read_json(context.inputs["gate"] / GATE)["accepted"] if "gate" in context.inputs else {}
    verdict = judge(settings["name"], settings["parent"], evals, rules, inherited, _own_checks(context))
    for check in verdict["checks"]:
        print(f"{check['verdict']}: {check['summary']}")
        if check["verdict"] == "inconclusive":
            context.warnings.append(f"Inconclusive drop in {check['summary']}")
    write_json(context.out / GATE, {"format": FORMAT} | verdict)
    return verdict


def _own_checks(context: Context) -> list[Check]:
    if not (sentences := context.settings.get("checks")):
        return []
    lines = list(map(json.loads, (context.inputs["train"] / "metrics.jsonl").read_text().splitlines()))
    return [check_metrics(sentence, lines) for sentence in sentences]
