"""What the veRL backend does around veRL: when it samples, how weights travel, and what its learner computes."""

import threading

import pytest

from posttrain.data import toy
from posttrain.distributed.visible import env_with_devices, visible_devices
from posttrain.inference.rollout import Rollout, Sampling
from posttrain.rewards.scorer import Scorer
from posttrain.tools.episodes import Question
from posttrain.train.collector import GroupCollector
from posttrain.train.experience import ExperienceMaker
from posttrain.train.rollouts import RolloutScheduler
from posttrain.train.verl.cluster import map_devices
from posttrain.utils.errors import StepError
from support.tensors import weights
from support.training import make_job, make_trainer

SAMPLING = Sampling([0], 1, 1)


class HeldSamplers:
    """A remote engine, and the scheduler's hooks. Each batch stays in flight until the scheduler waits for it."""

    remote, finished = True, 0

    def __init__(self, deaf_from=None):
        self.events, self.version, self.deaf_from = [], None, deaf_from
        self.waited_for, self.flying = threading.Semaphore(0), 0

    def sync(self, version):
        assert not self.flying
        self.events.append(f"sync {version}")
        if self.deaf_from is None or version < self.deaf_from:
            self.version = version

    def generate(self, prompts, sampling, hooks):
        assert not self.flying
        self.flying += 1
        self.events.append("validate" if sampling is SAMPLING else "start")
        assert self.waited_for.acquire(timeout=10)
        self.flying -= 1
        return [Rollout([self.version or 0], [0.0], version=self.version) for _ in prompts]

    def pause_if_asked(self):
        self.waited_for.release()

    def collector(self, folder, base, ahead):
        settings = {"backend": "verl", "asynchronous": ahead, "steps": 4, "batch_size": 1, "group_size": 2}
        job = make_job(folder, base, toy.rows("grpo")[:4], "grpo", **settings)
        experience = ExperienceMaker(job, job.stage, Scorer(job.stage.rewards), None)
        return GroupCollector(experience, RolloutScheduler(self, self), Sampling([0], 4, 1))


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr("posttrain.train.rollouts.TICK_SECONDS", 0.1)


@pytest.mark.parametrize("start", [0, 1], ids=["fresh", "resumed"])
@pytest.mark.parametrize("ahead", [False, True])
def test_nothing_is_sampled_before_the_first_sync_and_the_lag_is_at_most_one(base, tmp_path, ahead, start):
    samplers = HeldSamplers()
    collector, lags = samplers.collector(tmp_path, base, ahead), []
    for done in range(start, 4):
        batch, pending = collector.take(done), collector.scheduler.pending
        prompt = collector.context.data[collector.batches[done][0]].sequences[0].ids
        assert batch.policy.samples[0].sequence.ids == [*prompt, done - batch.metrics["lag"]]
        assert bool(pending and not pending.done()) == (ahead and done < 3)
        lags.append(batch.metrics["lag"])
    assert samplers.events[:2] == [f"sync {start}", "start"]
    assert lags == [0] + (3 - start) * [int(ahead)]


def test_rollouts_in_flight_are_drained_before_validation_and_kept(base, tmp_path):
    samplers = HeldSamplers()
    collector = samplers.collector(tmp_path, base, ahead=True)
    collector.take(0)
    assert collector.scheduler.sample_now([Question([99], {})], SAMPLING, done=1)[0].version == 1
    assert collector.take(1).policy.samples[0].sequence.ids[-1] == 0
    samplers.waited_for.release()
    collector.scheduler.pending.result()
    assert samplers.events == ["sync 0", "start", "start", "sync 1", "validate", "start"]


@pytest.mark.parametrize(("deaf_from", "origin"), [(0, "never got the weights"), (1, "the weights of update 0")])
def test_a_server_that_a_sync_did_not_reach_stops_the_stage(base, tmp_path, deaf_from, origin):
    collector = HeldSamplers(deaf_from).collector(tmp_path, base, ahead=True)
    with pytest.raises(StepError, match=origin):
        for done in range(3):
            collector.take(done)


@pytest.mark.parametrize("more", [{}, {"lora": True, "kl": 0.1, "updates": 2, "algorithm": "dr_grpo"}])
def test_on_the_same_rollouts_both_backends_take_the_same_steps(base, tmp_path, even_length_reward, more):
    settings = {"steps": 4, "batch_size": 4, "learning_rate": 1e-3, "schedule": "cosine", "warmup": 0.5} | more
    settings |= {"weight_decay": 1, "max_grad_norm": 0.1, "gradient_checkpointing": True}
    rows, batches = toy.rows("grpo")[:8], []
    trainer = make_trainer(make_job(tmp_path / "trl", base, rows, "grpo", **settings), base)
    next_batch = trainer.algorithm.next_batch
    trainer.algorithm.next_batch = lambda done: batches.append(next_batch(done)) or batches[-1]
    trainer.fit(tmp_path / "out")

    learner = make_trainer(make_job(tmp_path / "verl", base, rows, "grpo", backend="verl", **settings), base).learner
    for done, (batch, line) in enumerate(zip(batches, trainer.history, strict=True)):
        totals, norm, rate, *_ = learner.update(batch, done, lambda: None)
        assert [norm, rate] == pytest.approx([line["grad_norm"], line["learning_rate"]], rel=1e-3)
        assert totals["loss"] == pytest.approx(line["loss"], abs=1e-4) and line["grad_norm"] > 0.1
    ours, theirs, start = dict(learner.weights()), dict(trainer.learner.weights()), weights(base)
    apart, moved = (sum((ours[name] - other[name]).norm() for name in ours) for other in (theirs, start))
    assert apart < 1e-3 * moved


@pytest.mark.parametrize(
    ("given", "count", "for_ray"),
    [
        ({"ROCR_VISIBLE_DEVICES": "0,1,2"}, 3, {}),
        ({"ROCR_VISIBLE_DEVICES": "4,5", "CUDA_VISIBLE_DEVICES": "4,5"}, 2, {"HIP_VISIBLE_DEVICES": "4,5"}),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "0,2"}, 2, {"HIP_VISIBLE_DEVICES": "4,6"}),
        ({"ROCR_VISIBLE_DEVICES": "0,1"}, 0, {}),
    ],
)
def test_ray_and_judges_get_one_list_of_the_same_devices(given, count, for_ray):
    env = dict(given)
    map_devices(env, rocm=True, count=count)
    assert env == for_ray and visible_devices(env, count) == visible_devices(given, count)
    assert env_with_devices(given | {"OTHER": "1"}, ["5"]) == {"OTHER": "1", "CUDA_VISIBLE_DEVICES": "5"}
