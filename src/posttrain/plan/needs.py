"""What a step needs beyond the train image and one device."""

from typing import Any

from posttrain.store.spec import Step


def _rewards(step: Step) -> list[dict[str, Any]]:
    own = step.settings["stage"]["rewards"] if step.kind == "grpo" else []
    return list(step.settings.get("rewards", {}).values()) if step.kind == "eval" else own


def judge_devices(step: Step) -> int:
    """An evaluation serves one judge at a time."""
    counts = [reward["serve"]["devices"] for reward in _rewards(step) if reward.get("serve")]
    return max(counts, default=0) if step.kind == "eval" else sum(counts)


def on_verl(step: Step) -> bool:
    return step.kind == "grpo" and step.settings["stage"].get("backend") == "verl"


def needs_vllm_image(step: Step) -> bool:
    return on_verl(step) or bool(judge_devices(step)) or (step.kind == "grpo" and _engine(step) == "vllm")


def _engine(step: Step) -> object:
    return step.settings["stage"].get("engine")
