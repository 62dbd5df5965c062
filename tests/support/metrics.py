"""Checks on the metrics and findings that a training run leaves."""

import json
import statistics

TIMINGS = ("seconds", "tokens_per_second", "mfu", "peak_memory_gib")
TIMINGS += ("sampling_seconds", "tool_seconds", "reward_seconds", "slowest_seconds")


def assert_safeguards(run):
    """Check what `verl_probe.py` found."""
    found = json.loads((run / "probe.json").read_text())
    assert "a server that never got the weights" in found["unsynced"]
    assert (found["versions"], found["drained"], found["validated_at"]) == ([0, 0], 1, 2)
    assert "rollouts failed, the first because of ActorDiedError" in found["killed"]
    assert "loss is nan at update 3" in found["not_finite"] and "is checkpoint-2" in found["not_finite"]
    assert found["last_good"]
    return found


def gain(lines):
    rewards = [line["reward"] for line in lines]
    return statistics.fmean(rewards[-5:]) - statistics.fmean(rewards[:5])
