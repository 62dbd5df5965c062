"""This module writes the model card. The card is public and holds no time, so a reproduction gives the same bytes."""

import html
import json
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from posttrain.data import licences
from posttrain.report.card_data import CardData, CardSource, CardStage, by_environment, mask_locations
from posttrain.report.intervals import score_interval
from posttrain.store.verdicts import ungated_scores
from posttrain.utils.files import open_text

SMOKE_TAG = "smoke-run"
WARNINGS = "Warnings"
PROMPTS = {"plain": "plain text", "chat": "chat"}
# Markup becomes entities, since the Hub reads a backslash before a bracket as a formula. `a_b` needs no escape.
_MARKUP = re.compile(r"[\\`*\[\]<>&|$~#]|(?<![^\W_])_|_(?![^\W_])")
_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


def render_card(model: CardData) -> str:
    parts = [
        _front_matter(model),
        f"# {_escape(model.name)}",
        _summary(model),
        _section(WARNINGS, _bullets(model.warnings())),
        _serving(model),
        _scores(model),
        _release(model.release),
        _stages(model),
        _data(model),
        _provenance(model),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def read_warnings(folder: Path) -> list[str]:
    """Return the warnings in a folder's card, which its owner may have edited or written."""
    if not (folder / licences.README).is_file():
        return []
    try:
        with open_text(folder / licences.README) as file:
            found = re.search(rf"^## {WARNINGS}\s*\n(.*?)(?=^#|\Z)", file.read(), re.DOTALL | re.MULTILINE)
    except UnicodeError:
        return [f"{licences.README} is not in UTF-8, so its warnings could not be read."]
    lines = re.findall(r"^[-*] (.*)", found[1], re.MULTILINE) if found else []
    return [_UNPRINTABLE.sub(" ", html.unescape(line)) for line in lines]


def is_smoke(folder: Path) -> bool:
    tags = licences.front_matter(folder).get("tags")
    return isinstance(tags, list) and SMOKE_TAG in tags


def _own_licences(model: CardData) -> list[str]:
    return [model.license] if model.license else model.base.licenses


def _front_matter(model: CardData) -> str:
    datasets = [source.name for _, source in model.data if source.origin == "hub"]
    fields = licences.hub_metadata(_own_licences(model)) | {
        "base_model": model.base.name if model.base.origin == "hub" else None,
        "datasets": list(dict.fromkeys(datasets)),
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["posttrain", *dict.fromkeys(stage.kind for stage in model.stages), *[SMOKE_TAG] * model.smoke],
    }
    # JSON is YAML too, and leaves no word to be taken for a number or a date.
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value), "---"])


def _licence(names: list[str]) -> str:
    return ", ".join(names) or "unknown"


def _summary(model: CardData) -> str:
    stages = ", ".join(stage.name for stage in model.stages)
    words = f"Made with posttrain from {model.base.label}, through these stages: {stages}."
    words += f" Its licence: {_licence(_own_licences(model))}. The base's: {_licence(model.base.licenses)}."
    return _escape(words)


def _serving(model: CardData) -> str:
    command = " ".join(["vllm serve MODEL", *model.vllm_flags])
    use = (
        "Use the completions endpoint, and set your own stop strings."
        if model.chat_fault
        else "It holds its chat template and stop tokens, and also loads in transformers."
    )
    return _section("Serving", f"    {command}", f"`MODEL` is this folder, or its name on the Hub. {use}")


def _cell(score: dict[str, Any] | None) -> str:
    """Format a score. It is withheld if any item got no verdict, since the mean of the rest could flatter."""
    values = [item["score"] for item in score["items"]] if score else []
    if not score or not values:
        return "not measured"
    if None in values:
        return f"missing: {values.count(None)} of {len(values)} items got no verdict"
    low, high = score_interval(score)
    cut = f", {score['truncated']:.1%} cut" if score.get("truncated") else ""
    return f"{100 * fmean(values):.1f} ({100 * low:.1f} to {100 * high:.1f}){cut}"


def _scores(model: CardData) -> str:
    rows = []
    for name, score in model.after.items():
        base = model.before.get(name)
        prompts = [PROMPTS[each["prompt"]] if each else "" for each in (score, base)]
        rows.append([name, len(score["items"]), _cell(score), _cell(base), *prompts])
    return _section(
        "Scores",
        "In percent, with 95% intervals over items. A cut reply reached its length limit. These items were scored "
        f"after every stage. The recipe's engine was {_escape(model.engine)}.",
        markdown_table(["Task", "Items", "This model", "Base", "This model's prompt", "The base's prompt"], rows),
        "The base was tried both as plain text and with a chat template, and its higher score is shown. Tasks that "
        "need a chat, or that rank given choices, have one prompt for all models." * model.base_tried_both,
    )


def _release(scores: dict[str, dict[str, Any]]) -> str:
    own = next(iter(scores.values()), {})
    rows = [[name, len(own[name]["items"]), *(_cell(each.get(name)) for each in scores.values())] for name in own]
    about = "Scored once, on the exported model. No gate read these."
    return _section("Release scores", about, markdown_table(["Task", "Items", *scores], rows)) if rows else ""


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        return f"({', '.join(f'{key} {_format_setting(each)}' for key, each in value.items())})"
    if isinstance(value, list):
        return ", ".join(map(_format_setting, value))
    return f"{value:g}" if isinstance(value, float) else mask_locations(str(value))


def _settings(stage: CardStage) -> str:
    result = stage.manifest.result
    settings = stage.settings | {key: result[key] for key in ("steps", "factors") if result.get(key)}
    if sweep := result.get("sweep"):
        settings["chosen"] = f"as the best of {len(sweep['trials'])} trials, by {sweep['by']}"
    return "; ".join(f"{key} {_format_setting(value)}" for key, value in settings.items())


def _verdict(stage: CardStage) -> str:
    ungated = ", ".join(ungated_scores(stage.gate["checks"]))
    return f"{stage.verdict}; not gated: {ungated}" if ungated else stage.verdict


def _stages(model: CardData) -> str:
    rows = [[stage.name, stage.kind, _verdict(stage), _settings(stage)] for stage in model.stages]
    about = (
        "A gate compares a stage's scores with those of the stages that it is made from and of the base, item by item."
    )
    return _section("Training", markdown_table(["Stage", "Kind", "Gate", "Main settings"], rows), about)


def _source(source: CardSource) -> str:
    return ", ".join(filter(None, [source.label, source.part, source.revision and f"revision {source.revision[:12]}"]))


def _data(model: CardData) -> str:
    rows = [[name, _source(source), f"{source.rows:,}", _licence(source.licenses)] for name, source in model.data]
    about = (
        "Rows are those of one epoch, after filtering and mixing; a stage may have stopped before it saw them all. "
        "Licences are as the recipe or the source's own card states them. A collection's parts may have others."
    )
    return _section("Data", markdown_table(["Stage", "Source", "Rows", "Licence"], rows), about) if rows else ""


def _provenance(model: CardData) -> str:
    base = model.base
    facts = [f"Base: {base.label}{f', revision {base.revision}' if base.revision else ''}", f"Seed: {model.seed}"]
    facts += dict.fromkeys(f"Teacher: {_source(each)}, licence {_licence(each.licenses)}" for each in model.teachers)
    facts += [f"Step key of {stage.name}: {stage.manifest.key}" for stage in model.stages]
    rows = [[", ".join(names), *used] for used, names in by_environment(model.environments).items()]
    return _section("Provenance", _bullets(facts), markdown_table(["Steps", "Image", "Versions"], rows))


def _escape(value: object) -> str:
    """Return one line of literal Markdown. It must not begin a line, where a hyphen or a number would start a list."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", _UNPRINTABLE.sub(" ", str(value)).strip())


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape(line)}" for line in lines)


def markdown_table(headers: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {' | '.join(map(_escape, row))} |" for row in [headers, *rows]]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]]) if lines[1:] else ""


def _section(title: str, *blocks: str) -> str:
    return "\n\n".join([f"## {title}", *filter(None, blocks)]) if any(blocks) else ""
