"""Refilling, retiring and sampling across updates: with a scripted model for the rules, and a real one for resuming."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from posttrain.data import toy
from posttrain.inference.rollout import Rollout, Sampling
from posttrain.recipe.load import load_recipe
from posttrain.recipe.stages import Grpo
from posttrain.rewards.scorer import Verdict
from posttrain.store.checkpoints import KeptCheckpoints
from posttrain.train.collector import ALL_RETIRED, GroupCollector
from posttrain.train.context import PROGRESS_FILE, TrainProgress
from posttrain.train.experience import ExperienceMaker
from posttrain.train.rollouts import RolloutEngine, RolloutScheduler
from posttrain.utils.errors import PausedError, StepError
from posttrain.utils.files import read_json
from support.tensors import same_weights
from support.training import Killed, curve, killed_at, make_job, make_trainer, train

PROMPTS, STOP, FIRST_VERSION = 24, 0, 100
HOOKS = SimpleNamespace(heartbeat=lambda: None, tick=lambda: None, pause_if_asked=lambda: None)


class Script(RolloutEngine):
    """This stands for a model and its reward. Each token names the weights that sampled it."""

    exhausted, graders = None, {"math": SimpleNamespace(decides=True)}

    def __init__(self, job, rewards, stops=lambda length: True, **keys):
        stage = Grpo.model_validate(job.stage.dump(exclude_none=True) | {"group_size": 2} | keys)
        self.rewards, self.stops, self.remote, self.warnings = rewards, stops, stage.on_verl, []
        self.examples = {tuple(job.data[index].sequences[0].ids): index for index in range(PROMPTS)}
        self.begun, self.rounds = [], Counter()
        renderer = SimpleNamespace(reply=lambda prompt, ids: SimpleNamespace(text="", stopped=ids[-1] == STOP))
        job = replace(job, stage=stage, renderer=renderer, warn=self.warnings.append)
        sampling = Sampling([STOP], stage.max_new_tokens, 1)
        self.collector = GroupCollector(
            ExperienceMaker(job, stage, self, None), RolloutScheduler(self, HOOKS), sampling
        )

    def sync(self, version):
        self.version = version

    def generate(self, prompts, sampling, progress):
        self.rounds[self.version] += 1
        self.begun += [self.examples[tuple(prompt)] for prompt in prompts if tuple(prompt) in self.examples][::2]
        return [self._segment(sampling.max_new_tokens) for _ in prompts]

    def _segment(self, room):
        ids = []
        while len(ids) < room and STOP not in ids:
            ids.append(STOP if ids and self.stops(len(ids)) else FIRST_VERSION + self.version)
        return Rollout(ids, len(ids) * [-1.0], version=self.version)

    def score(self, groups):
        return [[Verdict({"math": each}, each) for each in self.rewards(int(own.row["answer"]))] for own in groups]

    def batches(self):
        return [self.collector.take(done) for done in range(len(self.collector.batches))]


@pytest.fixture(scope="module")
def job(tmp_path_factory, base):
    rows = [{"question": f"Copy {number + 10}", "answer": str(number)} for number in range(PROMPTS)]
    return make_job(tmp_path_factory.mktemp("collector"), base, rows, "grpo", batch_size=4, steps=6, max_new_tokens=12)


def one_in_three(example):
    """A third of the prompts give a gradient, a third are solved, and a third are too hard."""
    return [[0, 1], [1, 1], [0, 0]][example % 3]


def test_by_default_an_update_takes_the_next_prompts_whatever_their_rewards(job):
    script = Script(job, one_in_three)
    assert [len(batch.policy.groups) for batch in script.batches()] == 6 * [4]
    assert sorted(script.begun) == list(range(PROMPTS)) and set(script.rounds.values()) == {1}


def test_refilling_gives_a_full_batch_of_gradients_and_discards_none(job):
    script = Script(job, one_in_three, refill=8)
    batches = script.batches()
    assert all(len(batch.policy.groups) >= 4 for batch in batches)
    assert all(any(sample.advantages) for batch in batches for sample in batch.policy.samples)
    assert sum(batch.metrics["groups"] for batch in batches) == sum(example % 3 == 0 for example in script.begun)
    assert sum(batch.metrics["replaced_groups"] for batch in batches) == sum(each % 3 > 0 for each in script.begun)
    assert sum(batch.metrics["sampled_tokens"] for batch in batches) == 2 * 2 * len(script.begun)
    assert max(batch.metrics["varied_groups"] for batch in batches) < 1


def test_refilling_stops_at_its_cap(job):
    script = Script(job, lambda example: [0, 0], refill=1.5)
    assert {(batch.metrics["groups"], batch.metrics["replaced_groups"]) for batch in script.batches()} == {(4, 6)}
    assert len(script.begun) == 6 * (4 + 6)


def test_only_a_solved_prompt_is_retired(job):
    script = Script(job, one_in_three, retire_at=1, steps=18)
    assert script.batches()[-1].metrics["retired"] == PROMPTS // 3
    counts = Counter(script.begun)
    assert all(counts[each] == 1 if each % 3 == 1 else counts[each] == 4 for each in range(PROMPTS))


def test_retired_prompts_return_before_a_batch_would_repeat_the_last_few(job):
    script = Script(job, lambda example: [0, 1] if example < 2 else [1, 1], retire_at=1, steps=18)
    script.batches()
    assert ALL_RETIRED in script.warnings and max(Counter(script.begun).values()) <= 4


def test_a_long_reply_holds_up_no_update_once_the_pipeline_is_full(job):
    script = Script(job, one_in_three, stops=lambda length: False, max_lag=3, steps=8)
    batches = script.batches()
    assert [script.rounds[done] for done in range(8)] == [4] + 7 * [1]
    assert [batch.metrics["lag"] for batch in batches] == [0, 1, 2, 3, 3, 3, 3, 3]
    assert batches[5].policy.samples[0].sequence.ids[-12:] == [100 + done for done in (2, 3, 4, 5) for _ in range(3)]
    assert len(script.begun) == 8 * 4


@settings(suppress_health_check=[HealthCheck.too_slow])
@given(st.integers(0, 4), st.sampled_from([0, 0.5, 3]), st.booleans(), st.sampled_from([0.05, 0.2, 0.6]), st.integers())
def test_no_token_is_older_than_the_lag_and_every_batch_is_full(job, lag, refill, ahead, chance, seed):
    rng, lag = random.Random(seed), lag + ahead
    keys = {"max_lag": lag, "refill": refill, "retire_at": 1} | (
        {"backend": "verl", "asynchronous": True} if ahead else {}
    )
    script = Script(job, one_in_three, lambda length: rng.random() < chance, **keys)
    batches = script.batches()
    for done, batch in enumerate(batches):
        replies = [sample.sequence.ids[-len(sample.logps) :] for sample in batch.policy.samples]
        assert len(batch.policy.groups) >= 4 and batch.metrics.get("replaced_groups", 0) <= 4 * refill
        assert max(done + FIRST_VERSION - reply[0] for reply in replies) == batch.metrics.get("lag", 0) <= lag
        assert all(STOP not in reply[:-1] and (len(reply) == 12 or reply[-1] == STOP) for reply in replies)
    used = sum(len(batch.policy.groups) + batch.metrics.get("replaced_groups", 0) for batch in batches)
    assert used + len(script.collector.state(6).groups) == len(script.begun)


def test_a_failed_segment_stops_its_own_update_and_so_reaches_no_checkpoint(job, monkeypatch):
    script = Script(job, one_in_three, stops=lambda length: False, max_lag=3, steps=8)
    script.collector.experience.save_and_fail = Mock(side_effect=StepError("stopped"))
    script.collector.take(0)
    with monkeypatch.context() as patched, pytest.raises(StepError):
        healthy = script.generate
        patched.setattr(script, "generate", lambda *asked: [*healthy(*asked)[:-1], Rollout([], [], "it was lost")])
        script.collector.take(1)
    assert all(len(script.collector.take(done).policy.groups) == 4 for done in range(1, 8))


def test_the_next_batch_is_being_sampled_while_this_one_is_scored(job):
    sampling_meanwhile = []
    script = Script(job, one_in_three, backend="verl", asynchronous=True)
    script.rewards = lambda example: sampling_meanwhile.append(bool(script.collector.scheduler.pending)) or [0, 1]
    script.batches()
    assert sampling_meanwhile == 5 * 4 * [True] + 4 * [False]


def test_a_penalty_for_length_does_not_hide_that_all_rewards_are_equal(job):
    rng = random.Random(0)
    script = Script(job, lambda example: [0, 0], lambda length: rng.random() < 0.2, overlong={"tokens": 12})
    batch = script.collector.take(0)
    assert any(any(sample.advantages) for sample in batch.policy.samples) and not batch.metrics["varied_groups"]


ALL = {"batch_size": 2, "group_size": 2, "steps": 8, "save_every": 2, "learning_rate": 1e-3, "max_new_tokens": 5}
ALL |= {"refill": 1, "retire_at": 1, "max_lag": 2}


@pytest.fixture
def unbroken(base, tmp_path, even_length_reward):
    job = make_job(tmp_path / "unbroken", base, toy.rows("grpo")[:16], "grpo", **ALL)
    make_trainer(replace(job, keep=KeptCheckpoints(states=[4])), base).fit(tmp_path / "unbroken/out")
    lines = curve(tmp_path / "unbroken")
    # What the model has learned since a token was sampled is no fault of the engine's.
    assert max(line["logprob_error"] for line in lines) < 1.0001
    assert lines[3]["retired"] and lines[4]["lag"] and any(line["replaced_groups"] for line in lines[:4])
    return tmp_path / "unbroken"


def test_a_kill_or_a_pause_keeps_the_place_the_retired_prompts_and_the_open_replies(base, tmp_path, unbroken):
    folder, rows = tmp_path / "broken", toy.rows("grpo")[:16]
    with pytest.raises(Killed):
        train(folder, base, "grpo", rows, progress=killed_at(5), **ALL)
    # The second question in update 6 comes while its replies are sampled.
    asked = Counter()
    job = make_job(folder, base, rows, "grpo", **ALL)
    trainer = make_trainer(replace(job, must_pause=lambda: asked.update([trainer.done]) or asked[5] > 1), base)
    with pytest.raises(PausedError, match="after update 5"):
        trainer.fit(folder / "out")
    assert train(folder, base, "grpo", rows, **ALL)["resumed_after"] == 5
    assert curve(folder) == curve(unbroken) and same_weights(folder / "out/model", unbroken / "out/model")


def test_a_fork_goes_on_with_the_open_replies(base, tmp_path, unbroken):
    state = unbroken / "out/states/checkpoint-4"
    job = make_job(tmp_path / "fork", base, toy.rows("grpo")[:16], "grpo", **ALL | {"steps": 4})
    job = replace(job, fork=state, start=TrainProgress(**read_json(state / PROGRESS_FILE)))
    make_trainer(job, base).fit(tmp_path / "fork/out")
    assert same_weights(tmp_path / "fork/out/model", unbroken / "out/model")


def test_a_reply_in_segments_has_the_log_probs_of_a_whole_one(base, tmp_path, even_length_reward):
    train(tmp_path, base, "grpo", **ALL | {"learning_rate": 1e-9, "steps": 3})
    assert all(line["logprob_error"] < 1.0001 and line["reply_tokens"] > 4 for line in curve(tmp_path))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"max_lag": 0, "backend": "verl", "asynchronous": True}, "at least 1"),
        ({"max_lag": 1, "tools": ["calculator"]}, "takes no max_lag"),
        ({"max_lag": 8, "max_new_tokens": 8}, "below max_new_tokens"),
        ({"overlong": {"tokens": 300}}, "above max_new_tokens"),
    ],
)
def test_settings_that_could_not_hold_are_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        Grpo(kind="grpo", data=[{"path": "unused"}], rewards=["math"], **keys)


def test_a_written_clip_holds_for_every_algorithm_of_a_sweep(project):
    swept = "grpo={clip_low: 0.2, clip_high: 0.2, updates: 2, sweep: {algorithm: [grpo, gspo, cispo]}}"
    trials = load_recipe("small.yaml", [swept]).trials_of("grpo").values()
    assert {trial.stage.clip_range for trial in trials} == {(0.8, 1.2)}
