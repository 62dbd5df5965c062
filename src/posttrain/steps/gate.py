"""These steps decide from scores whether a run may go on, and with which trial of a sweep."""

import shutil
import statistics
from collections import defaultdict
from typing import Any

from posttrain.data.decontamination import QUESTIONS, fingerprint, words
from posttrain.data.normalise import questions
from posttrain.evaluate.evaluator import ITEMS
from posttrain.evaluate.gate import EVAL, GateRules, check_metrics, gate_verdict
from posttrain.evaluate.stopping import with_all_replies
from posttrain.recipe.branching import DIVERGED, stage_of_trial
from posttrain.recipe.schema import VALIDATION
from posttrain.recipe.tasks import task_of
from posttrain.steps.second_look import SecondLookScorer
from posttrain.store.results import LOG, MANIFEST
from posttrain.store.spec import FORMAT
from posttrain.train import metrics
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import link_or_copy, read_json, write_json
from posttrain.worker.context import Context, Result

GATE = "gate.json"


def decide_gate(context: Context) -> Result:
    """Give the verdict on one stage. The verdict is published whether the stage passes or fails."""
    settings, evals = (
        context.settings,
        {name: each["scores"] for name, each in _read_all(context, "eval", EVAL).items()},
    )
    inherited = [gate["accepted"] for gate in _read_all(context, "gate", GATE).values()]
    lines = metrics.read(context.inputs["train"] / "metrics.jsonl") if settings.get("checks") else []
    checks = [check_metrics(sentence, lines) for sentence in settings.get("checks") or []]
    evals, scorer = (
        with_all_replies(evals, read_json(context.inputs["first"] / ITEMS)),
        SecondLookScorer(context, evals),
    )
    second = scorer.second_look()
    if settings.get("smoke") and second.scores:  # No score is in doubt here, and the second look must be tried too.
        second.take({settings["name"]: set(second.scores)})
    verdict = gate_verdict(evals, GateRules.of(settings), inherited, second, checks)
    scorer.save()
    for check in verdict["checks"]:
        print(f"{check['verdict']}: {check['summary']}")
        if check["verdict"] == "inconclusive":
            context.warnings.append(f"Inconclusive drop in {check['summary']}")
    write_json(context.out / GATE, {"format": FORMAT} | verdict)
    return verdict


def _read_all(context: Context, kind: str, file: str) -> dict[str, Any]:
    """Read a file of each input that is named KIND/STAGE, and return them by stage."""
    folders = {name.partition("/")[2]: folder for name, folder in context.inputs.items() if name.startswith(f"{kind}/")}
    return {stage: read_json(folder / file) for stage, folder in folders.items()}


def choose_trial(context: Context) -> Result:
    """Choose the best trial of a sweep, and make its result the stage's."""
    metric, trials = context.settings["by"], context.settings["trials"]
    manifests = [read_json(context.inputs[f"trial/{index}"] / MANIFEST) for index in range(len(trials))]
    scored = [trial | _trial_score(context, index, metric) for index, trial in enumerate(trials)]
    for trial in scored:
        print(f"{trial['name']} {trial['values']}: {trial.get(DIVERGED) or trial['score']}")
        if DIVERGED in trial:
            context.warn(f"The trial with {trial['values']} diverged, and loses. {trial[DIVERGED]}.")
        elif trial["score"] is None:
            raise StepError(f"{trial['name']} has no {metric or 'score on some validation items'}.")
    scores = [trial["score"] for trial in scored]
    if not (finished := [score for score in scores if score is not None]):
        reasons = "".join(f"\n  {trial['name']} {trial['values']}: {trial[DIVERGED]}." for trial in scored)
        raise StepError(
            f"All {len(trials)} trials diverged:{reasons}\nSweep other values, such as lower learning rates. "
            f"If the cause lay elsewhere, try again with --rerun {stage_of_trial(trials[0]['name'])}."
        )
    top = min(finished) if metric in ("val_loss", "val_teacher_kl") else max(finished)
    best, by = scores.index(top), metric or "validation tasks"
    if scores.count(top) > 1:
        context.warn(f"{scores.count(top)} trials tie by {by}, so the first of them is kept.")
    context.warnings += manifests[best]["warnings"]
    others = shutil.ignore_patterns(MANIFEST, LOG)
    shutil.copytree(context.inputs[f"trial/{best}"], context.out, False, others, link_or_copy, dirs_exist_ok=True)
    return manifests[best]["result"] | {"sweep": {"by": by, "best": trials[best]["name"], "trials": scored}}


def _trial_score(context: Context, index: int, metric: str | None) -> dict[str, Any]:
    folder = context.inputs[f"trial/{index}" if metric else f"scores/{index}"]
    result = read_json(folder / MANIFEST)["result"]
    if DIVERGED in result:
        return {"score": None, DIVERGED: result[DIVERGED]}
    return {"score": result["last"].get(metric) if metric else _overall(read_json(folder / EVAL))}


def _overall(evaluation: dict[str, Any]) -> float | None:
    """Average the tasks' scores. Each task counts once, however many scores it has."""
    tasks = defaultdict(list)
    for name, score in evaluation["scores"].items():
        if any(item["score"] is None for item in score["items"]):
            return None
        tasks[task_of(name)].append(score["mean"])
    return statistics.fmean(map(statistics.fmean, tasks.values()))


def check_leakage(context: Context) -> Result:
    """Check that sweeps choose on none of the items whose scores are reported."""
    own = _question_hashes(context, VALIDATION)
    for group in ("eval", "release"):
        for other, theirs in _question_hashes(context, group).items() if f"{group}/items" in context.inputs else []:
            for name, ours in own.items():
                if shared := ours & theirs:
                    raise InputError(
                        f"eval.validation.{name} shares {len(shared)} items with the reported task {other}, whose "
                        "score would then flatter the chosen trial. Give it items of its own."
                    )
    return {"items": sum(map(len, own.values()))}


def _question_hashes(context: Context, group: str) -> dict[str, set[bytes]]:
    found: dict[str, set[bytes]] = {}
    for score, entry in read_json(context.inputs[f"{group}/items"] / ITEMS).items():
        fetched = context.inputs.get(f"{group}/task/{task_of(score)}")
        texts = read_json(fetched / QUESTIONS) if fetched else map(_question, entry["items"])
        found.setdefault(task_of(score), set()).update(fingerprint(words(text)) for text in texts)
    return found


def _question(item: dict[str, Any]) -> str:
    """Return an item's question. Rows that replace an lm-eval task's data have no fixed layout."""
    if isinstance(item.get("prompt"), list):
        return " ".join([item.get("prefix", ""), *questions({"prompt": item["prompt"]})])
    texts = [value for value in item.values() if isinstance(value, str)]
    named = (item[key] for key in ("question", "prompt", "problem") if isinstance(item.get(key), str))
    return next(named, None) or max(texts, key=len, default=str(item))
