"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group.

Each batch of rollouts gives one update, so the policy that sampled is the one being trained and no ratio is ever
clipped. The loss is the mean over the batch's reply tokens, which TRL calls `dapo`.
"""

import operator
import statistics
from collections import Counter
from collections.abc import Iterator

from trl import GRPOConfig, GRPOTrainer

from posttrain.chat.render import Sequence
from posttrain.model.batches import batches_by_length
from posttrain.model.forward import Forward
from posttrain.model.generate import generate
from posttrain.model.memory import generation_tokens
from posttrain.recipe.stages import Grpo, TrlOptions
from posttrain.rewards.base import Group
from posttrain.rewards.scorer import Scorer, Verdict
from posttrain.train.base import Job, Part, WholeBatchTrainer

MAX_SILENT_BATCHES = 3


def advantages(rewards: list[float | None]) -> list[float]:
    """One group's rewards, centred and scaled. A reply without a verdict counts for nothing and moves nothing."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known) + 1e-4
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def policy_parts(
    forward: Forward, groups: list[list[Sequence]], gains: list[list[float]], temperature: float
) -> Iterator[Part]:
    tokens = sum(sum(rollout.mask) for group in groups for rollout in group)
    trees, weights = [], []
    for rollouts, own in zip(groups, gains, strict=True):
        # A reply with no advantage has no gradient.
        useful = [rollout for rollout, gain in zip(rollouts, own, strict=True) if gain]
        remaining = (-gain / tokens for gain in own if gain)
        for tree in forward.trees(useful) if useful else []:
            trees.append(tree)
            weights.append([next(remaining) for _ in tree.counts])
    for group, share in forward.micro_batches(trees):
        each = [share * weight for index in group for weight in weights[index]]
        total = forward.score([trees[index] for index in group], temperature, each).total
        # The loss weighs each token's probability ratio, which is 1, and has the gradient of its log-prob.
        counts = [count for index in group for count in trees[index].counts]
        yield {"loss": total - total.detach() + sum(map(operator.mul, each, counts))}


class GrpoTrainer(WholeBatchTrainer, GRPOTrainer):
    config_class = GRPOConfig

    def __init__(self, forward: Forward, job: Job, stage: Grpo, scorer: Scorer) -> None:
        self.stage, self.scorer = stage, scorer
        self.silent: Counter[str] = Counter()
        """For each reward, the batches in a row in which it gave no verdict at all."""
        options = {
            "num_generations": stage.group_size,
            "per_device_train_batch_size": stage.group_size,
        }
        # TRL wants a reward function, but would count a missing verdict as zero. `parts` does the scoring.
        super().__init__(forward, job, options, reward_funcs=scorer.score)
        scorer.connect(self.show_life)

    def sample(self, prompts: list[list[int]]) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in prompts]
        lengths = [len(prompt) + self.stage.max_new_tokens for prompt in prompts]
        training = self.model.training
        self.model.eval()
        stage, stop_ids = self.stage, self.job.renderer.stop_ids
        sampling = stage.trl.dump(exclude_none=True, exclude=set(TrlOptions.model_fields))
        for group in batches_by_length(lengths, generation_tokens(self.forward.budget)):
            batch = [prompts[index] for index in group]
            sampled = generate(self.model, batch, stop_ids, stage.max_new_tokens, stage.temperature, **sampling)
            for index, ids in zip(group, sampled, strict=True):
                replies[index] = ids
            self.show_life()
            # Sampling for one step or validation can take longer than the time that is left.
            if self.job.must_pause():
                self.pause()
        self.model.train(training)
        return replies

    def parts(self, examples: list[int]) -> Iterator[Part]:
        size, questions = self.stage.group_size, [self.job.data[index] for index in examples]
        prompts = [question.sequences[0].ids for question in questions for _ in range(size)]
        sampled = self.sample(prompts)
        replies = list(map(self.job.renderer.reply, prompts, sampled))
        scored = self.scorer.score(
            [Group(question.row or {}, replies[i * size : (i + 1) * size]) for i, question in enumerate(questions)]
        )
        verdicts = [verdict for group in scored for verdict in group]
        groups = [advantages([verdict.total for verdict in group]) for group in scored]
        known = [verdict.total for verdict in verdicts if verdict.total is not None]
        by_reward = self._checked_means(verdicts)
        yield {
            "loss": 0.0,
            "reward": statistics.fmean(known),
            "no_verdict": len(verdicts) - len(known),
            "varied_groups": statistics.fmean(map(any, groups)),
            "stopped": statistics.fmean(reply.stopped for reply in replies),
            "reply_tokens": statistics.fmean(map(len, sampled)),
        } | (by_reward if len(self.stage.rewards) > 1 else {})
        rollouts = list(map(Sequence.of, prompts, sampled))
        by_prompt = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        yield from policy_parts(self.forward, by_prompt, groups, self.stage.temperature)

    def _checked_means(self, verdicts: list[Verdict]) -> Part:
        """Each reward's mean. Training without one of them would teach something else, so that ends the stage."""
        means: Part = {}
        for name in self.scorer.graders:
            scores = [verdict.parts[name] for verdict in verdicts if name in verdict.parts]
            if known := [score for score in scores if score is not None]:
                means[f"reward/{name}"], self.silent[name] = statistics.fmean(known), 0
            elif scores:
                self.silent[name] += 1
        if self.scorer.exhausted:
            self.give_up(f"{self.scorer.exhausted}. Raise its max_calls to go on.")
        if all(verdict.total is None for verdict in verdicts):
            self.give_up(f"None of {len(verdicts)} replies got a verdict: {self.scorer.reasons()}.")
        if stuck := [name for name, batches in self.silent.items() if batches >= MAX_SILENT_BATCHES]:
            self.give_up(f"'{stuck[0]}' gave no verdict in {MAX_SILENT_BATCHES} batches: {self.scorer.reasons()}.")
        return means
