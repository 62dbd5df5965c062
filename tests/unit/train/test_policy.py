"""From replies and rewards to a loss."""

import math
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from trl.rewards import get_soft_overlong_punishment

from posttrain.chat.render import TokenSequence
from posttrain.inference.rollout import Rollout
from posttrain.model.forward import ModelRunner, token_logps
from posttrain.model.load import load_model
from posttrain.recipe.stages import Grpo
from posttrain.train.experience import length_penalty, pass_at
from posttrain.train.learner import accumulate
from posttrain.train.policy_loss import (
    PolicyBatch,
    Sample,
    group_advantages,
    policy_metrics,
    policy_parts,
    token_losses,
)
from posttrain.utils.errors import StepError
from support import training
from support.tensors import assert_same_gradient, gradient
from support.training import make_job, make_trainer

BACKENDS = pytest.mark.parametrize("backend", ["trl", "verl"])
# The first digit of a reply is its reward in tenths. A 7 asks to be masked, and a 9 gets no verdict.
REWARD = """
def reward(completion):
    digit = int(completion[0])
    return None if digit == 9 else {"score": digit / 10, "mask": digit == 7}
"""


def stage_with(**settings):
    return Grpo(kind="grpo", data=[{"path": "unused"}], rewards=["math"], **settings)


class Bench:
    """A real trainer's experience maker, given replies of our choosing with the model's true log-probs."""

    def __init__(self, folder, base, groups, reward=REWARD, **settings):
        folder.mkdir(exist_ok=True)
        (folder / "reward.py").write_text(reward)
        rows = [{"question": f"Copy {number}", "answer": "1"} for number in range(len(groups))]
        sizes = {"batch_size": len(groups), "group_size": len(groups[0]), "rewards": [str(folder / "reward.py")]}
        self.job = make_job(folder, base, rows, "grpo", max_new_tokens=5, **sizes | settings)
        self.trainer, self.examples = make_trainer(self.job, base), list(range(len(groups)))
        prompts = [self.job.data[example].sequences[0].ids for example in self.examples for _ in groups[0]]
        self.rollouts = list(map(self._rollout, prompts, (text for group in groups for text in group)))

    def _rollout(self, prompt, text):
        """A full stop stands for the stop token."""
        renderer = self.job.renderer
        ids = [id for letter in text for id in (renderer.stop_ids[:1] if letter == "." else renderer.plain(letter))]
        return Rollout(ids, token_logps(self.trainer.learner.model, [TokenSequence.of(prompt, ids)])[0].tolist())

    def scored(self):
        size = len(self.rollouts) // len(self.examples)
        groups = [self.rollouts[start : start + size] for start in range(0, len(self.rollouts), size)]
        return self.trainer.algorithm.experience.score(self.examples, groups, seed=0)

    def judge(self):
        return self.trainer.algorithm.experience.make_batch(self.scored())

    def parts(self):
        return policy_parts(self.trainer.learner.forward, self.judge().policy, self.job.stage)

    def metrics(self):
        return self.trainer.algorithm.metrics(self.judge(), accumulate(self.parts()))

    def gradient(self):
        return gradient(self.trainer.learner.model, self.parts())


@BACKENDS
@pytest.mark.parametrize(
    ("algorithm", "gains", "loss"),
    [
        # Rewards 0.8, 0.2, 0.2 and 0 have mean 0.3 and deviation 0.34641. All eight replies have 19 tokens.
        ("grpo", [1.44296, -0.28859, -0.28859, -0.86578], -(2 * 1.44296 - 5 * 0.28859 - 4 * 0.86578) / 19),
        ("dr_grpo", [0.5, -0.1, -0.1, -0.3], -(2 * 0.5 - 5 * 0.1 - 4 * 0.3) / (8 * 5)),
        # Each reply counts once, and a group's advantages add up to 0.
        ("gspo", [1.44296, -0.28859, -0.28859, -0.86578], 0),
    ],
)
def test_advantages_and_loss_match_the_worked_example(base, tmp_path, backend, algorithm, gains, loss):
    bench = Bench(tmp_path, base, [["8.", "2.", "21.", "011."], 4 * ["5."]], backend=backend, algorithm=algorithm)
    varied, level = bench.judge().policy.groups
    assert [sample.advantages[0] for sample in varied + level] == pytest.approx(gains + 4 * [0], abs=1e-5)
    assert bench.metrics()["loss"] == pytest.approx(loss, abs=1e-5)
    assert bench.trainer.algorithm.experience.validate(bench.scored())["loss"] == pytest.approx(loss, abs=1e-5)


def test_the_clip_the_correction_and_the_kl_term_match_the_worked_example():
    stage, old = stage_with(clip_low=0.2, clip_high=0.28, kl=0.1), torch.zeros(5)
    logps = torch.tensor([1.5, 1.25, 0.5, 0.5, 1.5]).log().requires_grad_()
    gains = torch.tensor([1.0, 1, 1, -1, -1])
    losses, bound, _ = token_losses(stage, logps, old, gains, None, None)
    assert losses.tolist() == pytest.approx([-1.28, -1.25, -0.5, 0.8, 1.5])
    assert bound.tolist() == [True, False, False, True, False]
    assert torch.autograd.grad(losses.sum(), logps)[0].tolist() == pytest.approx([0, -1.25, -0.5, 0, 1.5])
    sampled = torch.tensor([1, 2, 0.8, 0.1, 1]).log()
    assert token_losses(stage, old, old, gains, sampled, None)[0].tolist() == pytest.approx([-1, -0.5, -1.25, 2, 1])
    kl = token_losses(stage, old, old, 0 * gains, None, old + math.log(2))[0]
    assert kl.tolist() == pytest.approx(5 * [0.1 * (2 - math.log(2) - 1)])


def test_gspo_clips_whole_replies_by_their_mean_log_ratio():
    stage, old = stage_with(algorithm="gspo", clip_low=0.1, clip_high=0.1), torch.zeros(4)
    # The first reply's ratio is the root of 4 * 0.27, and the second's that of 1.2 * 1.2.
    logps = torch.tensor([4, 0.27, 1.2, 1.2]).log().requires_grad_()
    losses, bound, _ = token_losses(stage, logps, old, torch.ones(4), None, None, [2, 2])
    assert losses.tolist() == pytest.approx([-(1.08**0.5), -(1.08**0.5), -1.1, -1.1])
    assert torch.autograd.grad(losses.sum(), logps)[0].tolist() == pytest.approx(2 * [-(1.08**0.5)] + [0, 0])
    assert bound.tolist() == [False, False, True, True]


def test_cispo_clips_a_token_s_weight_and_keeps_its_gradient():
    ratios, gains = torch.tensor([9, 2, 0.01, 9]), torch.tensor([1.0, 1, 1, -1])
    logps = (ratios.log() - 3).requires_grad_()
    losses, *_ = token_losses(stage_with(algorithm="cispo"), logps, torch.full([4], -3.0), gains, None, None)
    weights = torch.tensor([-5, -2, -0.01, 5])
    torch.testing.assert_close((losses, *torch.autograd.grad(losses.sum(), logps)), (weights * logps, weights))


def test_a_clip_has_its_algorithm_s_default_and_written_out_it_changes_no_key():
    assert stage_with(algorithm="gspo").clip_range == pytest.approx((0.9997, 1.0004))
    assert stage_with(algorithm="gspo", clip_low=0.2).clip_range[0] == pytest.approx(0.8)
    assert stage_with(clip_low=0.2, clip_high=0.2) == stage_with()


def test_the_length_penalty_is_trl_s_and_lowers_the_reward_that_is_learned_from(base, tmp_path):
    stage, theirs = stage_with(max_new_tokens=20, overlong={"tokens": 8}), get_soft_overlong_punishment(20, 8)
    assert [-length_penalty(stage, n) for n in range(1, 21)] == pytest.approx(theirs([n * [0] for n in range(1, 21)]))
    settings = {"algorithm": "dr_grpo", "overlong": {"tokens": 2, "penalty": 0.4}}
    bench = Bench(tmp_path, base, [["5.", "51.", "511.", "51111"]], **settings)
    assert [each.advantages[0] for each in bench.judge().policy.samples] == pytest.approx([0.15, 0.15, -0.05, -0.25])
    assert (bench.metrics()["reward"], bench.metrics()["length_penalty"]) == pytest.approx((0.5, 0.15))
    assert not bench.trainer.algorithm.experience.is_useful(bench.scored()[0])


@BACKENDS
def test_each_token_can_have_an_advantage_of_its_own(base, backend):
    model, sequence, advantages = load_model(base, training=True), TokenSequence.of([1, 2], [3, 4, 5]), [0.0, 2.0, -0.5]
    (logps,) = token_logps(model, [sequence])
    weighted = -logps @ torch.tensor(advantages) / 3
    expected = gradient(model, [{"loss": weighted - weighted.detach() - 0.5}])
    batch = PolicyBatch([[Sample(sequence, advantages, logps.tolist())]], 3)
    assert_same_gradient(
        gradient(model, policy_parts(ModelRunner(model), batch, stage_with(backend=backend))), expected
    )


def test_a_reply_without_a_verdict_is_left_out_of_its_group():
    assert group_advantages([1, 0, 0, 1]) == pytest.approx([0.866, -0.866, -0.866, 0.866], abs=1e-3)
    assert group_advantages([1, None, 0]) == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    assert group_advantages([1, None, 1]) == group_advantages([None, None, None]) == [0, 0, 0]


@BACKENDS
@pytest.mark.parametrize("limit", [{"min_spread": 0.3}, {"min_best": 0.5}])
def test_a_dropped_group_is_as_if_it_had_not_been_sampled(base, tmp_path, backend, limit):
    both = Bench(tmp_path / "both", base, [["5.", "21."], ["1.", "3."]], backend=backend, **limit)
    assert_same_gradient(both.gradient(), Bench(tmp_path / "one", base, [["5.", "21."]]).gradient())
    assert both.metrics()["dropped_groups"] == both.metrics()["varied_groups"] == 0.5


@BACKENDS
def test_a_truncated_reply_can_be_masked_and_still_sets_its_group_s_mean(base, tmp_path, backend):
    bench = Bench(tmp_path, base, [["8.", "01111"]], backend=backend, algorithm="dr_grpo", mask_truncated=True)
    ((sample,),) = bench.judge().policy.groups
    assert sample.advantages == pytest.approx([0.4, 0.4]) and bench.metrics()["masked"] == 0.5
    assert bench.judge().transcripts[0]["replies"][1]["masked"] == "truncated"


def test_an_environment_s_masks_can_be_switched_off_and_all_false_changes_nothing(base, tmp_path):
    def batch(name, replies, **settings):
        return Bench(tmp_path / name, base, [replies], backend="verl", **settings).judge().policy

    silent = "def reward(completion): return int(completion[0]) / 10"
    assert batch("false", ["1.", "2."]) == batch("none", ["1.", "2."], reward=silent)
    assert batch("off", ["7.", "2."], environment_masks=False) == batch("plain", ["7.", "2."], reward=silent)
    ((kept,),) = batch("on", ["7.", "2."]).groups
    assert max(kept.advantages) < 0


@pytest.mark.parametrize(
    ("broken", "why"),
    [(Rollout([], [], "of a crash"), "of a crash"), (Rollout([], []), "empty"), (Rollout([5], [math.nan]), "finite")],
)
def test_a_bad_rollout_stops_the_step_or_scores_zero_and_is_counted(base, tmp_path, broken, why):
    strict = Bench(tmp_path / "strict", base, [["4.", "6."]], backend="verl")
    strict.rollouts[1] = broken
    with pytest.raises(StepError, match=f"1 of 2 rollouts failed.*{why}"):
        strict.judge()
    lenient = Bench(
        tmp_path / "zero", base, [["4.", "6."]], backend="verl", algorithm="dr_grpo", failed_rollouts="zero"
    )
    lenient.rollouts[1] = broken
    assert [sample.advantages for sample in lenient.judge().policy.groups[0]] == [[0.2, 0.2]]
    assert lenient.metrics().items() >= {"failed_rollouts": 1, "reward": 0.2, "masked": 0.5}.items()
    lenient.rollouts[0] = broken
    with pytest.raises(StepError, match="2 of 2 rollouts failed"):
        lenient.judge()


@BACKENDS
def test_a_reply_whose_log_probs_are_far_off_is_masked(base, tmp_path, backend):
    bench = Bench(tmp_path, base, [["8.", "21."]], backend=backend, algorithm="dr_grpo")
    batch = bench.judge().policy
    alone = policy_parts(bench.trainer.learner.forward, replace(batch, groups=[batch.groups[0][:1]]), bench.job.stage)
    expected = gradient(bench.trainer.learner.model, alone)
    bench.rollouts[1] = replace(bench.rollouts[1], logps=[logp - 1 for logp in bench.rollouts[1].logps])
    assert_same_gradient(bench.gradient(), expected)
    assert bench.metrics()["masked"] == 0.5 and bench.metrics()["logprob_error"] == pytest.approx(math.exp(3 / 5))


@pytest.mark.parametrize(("limit", "masked"), [(1.5, 0), (1.01, 1)])
def test_a_small_gap_over_a_long_reply_does_not_compound(base, limit, masked):
    model, sequence = load_model(base, training=True), TokenSequence.of([1], [index % 300 for index in range(1000)])
    sample = Sample.of(sequence, 1.0, (token_logps(model, [sequence])[0] - 0.012).tolist())
    stage = stage_with(backend="verl", mask_error_above=limit)
    totals = accumulate(policy_parts(ModelRunner(model), PolicyBatch([[sample]], 1000), stage), lambda: None)
    expected = {"loss": -math.exp(0.012) * (1 - masked), "logprob_error": math.exp(0.012), "masked_by_error": masked}
    assert policy_metrics(totals, stage) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sampling_params", [{}, {"top_k": 3, "repetition_penalty": 1.5}])
def test_with_equal_weights_the_sampler_s_log_probs_are_the_learner_s(base, tmp_path, sampling_params):
    trainer = Bench(tmp_path, base, [["1.", "2."]], temperature=0.7, trl=sampling_params).trainer
    prompts = [[5, 6, 7], [5, 6, 7], [8, 9]]
    for prompt, rollout in zip(prompts, training.sample(trainer, prompts), strict=True):
        own = token_logps(trainer.learner.model, [TokenSequence.of(prompt, rollout.ids)], 0.7)[0]
        assert rollout.logps == pytest.approx(own.tolist(), abs=1e-4)


def test_pass_at_k_is_the_mean_over_every_draw():
    for passed in range(7):
        for k in range(1, 7):
            draws = [any(draw) for draw in combinations([index < passed for index in range(6)], k)]
            assert pass_at(k, 6, passed) == pytest.approx(sum(draws) / len(draws))


def test_validation_has_its_own_sampling_and_leaves_out_replies_without_a_verdict(base, tmp_path):
    groups = [["8.", "1.", "1.", "1."], ["1.", "6.", "9.", "6."]]
    bench = Bench(tmp_path, base, groups, validation_sampling={"pass_score": 0.6, "top_p": 0.01, "samples": 4})
    metrics = bench.trainer.algorithm.experience.validate(bench.scored())
    expected = [(1 / 4 + 2 / 3) / 2, (1 / 2 + 1) / 2, 1]
    assert [metrics[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx(expected) and metrics["no_verdict"] == 1

    def distinct(sampling):
        return len({rollout.ids[0] for rollout in training.sample(bench.trainer, 16 * [[5, 6]], sampling)})

    torch.manual_seed(0)
    assert distinct(bench.trainer.algorithm.validation_sampling) <= 3 < 10 < distinct(bench.trainer.algorithm.sampling)
