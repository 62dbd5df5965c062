"""These records hold what the model card says of an exported model, and derive its warnings."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from posttrain.data import licences
from posttrain.store.results import Manifest
from posttrain.store.verdicts import ungated_scores

_ADDRESS = re.compile(r"\b[a-z][a-z0-9+.-]{1,20}://[^\s\"')]+", re.IGNORECASE)
_PATH = re.compile(r"(?<![\w./])(~[\w.-]*|/[^\s/]+)/[^\s\"'),;]*")


def mask_locations(words: str) -> str:
    """Hide paths and URLs, which could hold a user's name or a secret."""
    return _PATH.sub("(a path)", _ADDRESS.sub("(an address)", words))


@dataclass(frozen=True)
class CardSource:
    """This describes the base model or one source of data."""

    name: str
    origin: str
    """This is `hub`, `local` or `generated`."""
    licenses: list[str]
    revision: str | None = None
    part: str = ""
    rows: int = 0
    """This counts the examples in one epoch."""

    @property
    def label(self) -> str:
        return self.name if self.origin == "hub" else f"{self.name} ({self.origin})"


@dataclass(frozen=True)
class CardStage:
    """This describes one of the stages that made the model."""

    name: str
    kind: str
    settings: dict[str, Any]
    data: list[CardSource]
    manifest: Manifest
    gate: dict[str, Any]
    override_reason: str | None
    external_models: list[str]

    @property
    def verdict(self) -> str:
        return {"fail": "overridden", "inconclusive": "not established", "pass": "pass"}[self.gate["verdict"]]


@dataclass(frozen=True)
class CardData:
    name: str
    seed: int
    license: str | None
    base: CardSource
    stages: list[CardStage]
    before: dict[str, Any]
    """`before` holds the base's scores and `after` the last stage's, as in `eval.json`."""
    after: dict[str, Any]
    engine: str
    base_tried_both: bool
    release: dict[str, dict[str, Any]]
    """The exported model's scores come first, and then the reference models'."""
    environments: dict[str, dict[str, Any]]
    untested_parts: list[str]
    chat_fault: str | None
    vllm_flags: list[str]
    quantized: bool
    initial_adapter: str | None
    prefixes: bool
    smoke: bool
    dev: bool
    teachers: list[CardSource] = field(default_factory=list)
    """These outside models taught a stage, or wrote its data."""
    generated: dict[str, list[CardSource]] = field(default_factory=dict)
    """These are the prompts of each stage that made data."""

    @property
    def data(self) -> list[tuple[str, CardSource]]:
        """Return every source of data, with the stage that read it."""
        read = self.generated | {stage.name: stage.data for stage in self.stages}
        return [(name, source) for name, sources in read.items() for source in sources]

    def licence_warnings(self) -> list[str]:
        found = [licences.warning(f"the base model {self.base.label}", self.base.licenses)]
        if adapter := self.initial_adapter:
            found.append(f"Training went on with the adapter {adapter}, whose data and licences are unknown.")
        found += [licences.warning(f"the teacher {teacher.label}", teacher.licenses) for teacher in self.teachers]
        found += [licences.warning(f"the data {source.label}", source.licenses) for _, source in self.data]
        for stage in self.stages:
            if external := ", ".join(stage.external_models):
                found.append(
                    f"The stage {stage.name} merged weights from outside this run ({external}), so "
                    "their training data and its licences are unknown, and are not listed here."
                )
        return list(dict.fromkeys(filter(None, found)))

    def warnings(self) -> list[str]:
        found = []
        if self.smoke:
            found.append("This comes from a smoke run, of a few steps a stage. The model and its scores mean nothing.")
        if self.dev:
            found.append("It was made in dev mode, so no image holds the code that made it.")
        if self.quantized:
            found.append(
                "It was trained and scored as a LoRA adapter on the base in NF4. These weights are that adapter "
                "folded into the base's NF4 values, so they are the scored model. Quantising them again changes it."
            )
        if self.prefixes:
            found.append("It was trained with vectors beside its prompts, which a server must be given too.")
        if self.chat_fault:
            found.append(f"This is no chat model: {self.chat_fault}.")
        for stage in self.stages:
            found += _gate_warnings(stage)
        if ungated := ", ".join(ungated_scores(self.stages[-1].gate["checks"])):
            found.append(f"The last gate did not guard these scores, so they may have fallen unchecked: {ungated}.")
        if untested := " and ".join(self.untested_parts):
            found.append(
                f"The {untested} weights were carried along untested: no stage trained them and no "
                "evaluation ran them, while the text model that they work with has changed."
            )
        return found + self.licence_warnings()


def by_environment(environments: dict[str, dict[str, Any]]) -> dict[tuple[str, str], list[str]]:
    """Group the steps' names by the image and the library versions that they ran with."""
    users = defaultdict(list)
    for name, environment in environments.items():
        image = environment.get("image")
        where = f"{image['name']} ({image['flavor']}), sha256:{image['sha256']}" if image else "none"
        users[where, ", ".join(f"{key} {value}" for key, value in environment["versions"].items())].append(name)
    return users


def _gate_warnings(stage: CardStage) -> list[str]:
    gate, found = stage.gate, []
    if gate["failures"]:
        reason = mask_locations(stage.override_reason or "none").strip().rstrip(".")
        found.append(
            f"The gate after {stage.name} failed and was overridden. The reason given: {reason}. "
            f"It failed on {'; '.join(gate['failures'])}."
        )
    unsure = [check["summary"] for check in gate["checks"] if check["verdict"] == "inconclusive"]
    if unsure := [summary for summary in unsure if summary not in gate["failures"]]:
        found.append(
            f"It is not established that {stage.name} lost nothing. Its gate ran out of items with a drop beyond its "
            f"tolerance, which may be noise, on {'; '.join(unsure)}."
        )
    return found
