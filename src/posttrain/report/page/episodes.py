"""Show a stage's episodes: where their time went, and the best and the worst of the last update that kept any."""

import statistics
from collections import deque
from typing import Any

from posttrain.report.metrics import METRICS, read_lines
from posttrain.report.page.snapshot import Snapshot
from posttrain.store.spec import Step

PARTS = {"sampling_seconds": "Sampling", "tool_seconds": "Tool calls", "reward_seconds": "Reward and tests"}
PARTS |= {"slowest_seconds": "A batch's slowest episode"}
LAST_GROUPS = 8


def stage_episodes(seen: Snapshot) -> list[dict[str, Any]]:
    steps = (step for name in seen.stages for step in seen.steps_of(name) if step.name.endswith(".train"))
    found = (_episodes(seen, step) for step in steps if step.settings["stage"].get("tools"))
    return [each for each in found if each["shown"] or each["seconds"]]


def _episodes(seen: Snapshot, step: Step) -> dict[str, Any]:
    folder = seen.run.store.folder(step.id) if step.id in seen.done else seen.run.store.work(step.id).scratch
    lines = [line for line in read_lines(folder / METRICS) if PARTS.keys() <= line.keys()]
    groups = deque(read_lines(folder / "rollouts.jsonl"), LAST_GROUPS)
    episodes = [
        reply | {"step": group.get("step"), "prompt": group.get("prompt", [])}
        for group in groups
        if group.get("step") == groups[-1].get("step")
        for reply in group.get("replies", [])
        if reply.get("text") and reply.get("reward") is not None
    ]
    episodes.sort(key=lambda episode: episode["reward"])
    return {
        "name": step.stage,
        "seconds": {label: statistics.fmean(line[name] for line in lines) for name, label in PARTS.items() if lines},
        "lost": round(sum(line.get("lost_episodes", 0) for line in lines)),
        "shown": [episodes[-1], *episodes[:-1][:1]] if episodes else [],
    }
