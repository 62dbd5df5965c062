"""GRPO: sample a group of replies to each prompt, and move towards those that beat their group.

Each batch of rollouts gives one update, so the policy that sampled is the one being trained and no ratio is ever
clipped. The loss is the mean over the batch's reply tokens, which TRL calls `dapo`.
"""

import statistics
from collections import Counter
from collections.abc import Iterator

import torch
from trl import GRPOConfig, GRPOTrainer

from posttrain.chat.render import Sequence
from posttrain.model.forward import batches_by_length, token_logps
from posttrain.model.generate import cut_at_stop
from posttrain.model.load import Model, mixed_precision
from posttrain.recipe.stages import Grpo
from posttrain.rewards.base import Group
from posttrain.rewards.scorer import Scorer, Verdict
from posttrain.train.base import Job, Part, WholeBatchTrainer

# Generation keeps no activations, so it takes this many times the tokens of a training micro-batch.
GENERATION_FACTOR = 16
MAX_SILENT_BATCHES = 3


def advantages(rewards: list[float | None]) -> list[float]:
    """One group's rewards, centred and scaled. A reply without a verdict counts for nothing and moves nothing."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(known), statistics.stdev(known) + 1e-4
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def policy_parts(model: Model, rollouts: list[Sequence], gains: list[float], stage: Grpo) -> Iterator[Part]:
    tokens = sum(sum(rollout.mask) for rollout in rollouts)
    # A reply with no advantage has no gradient.
    useful = [(rollout, gain) for rollout, gain in zip(rollouts, gains, strict=True) if gain]
    for group in batches_by_length([len(rollout.ids) for rollout, _ in useful], stage.micro_batch_tokens):
        scored = token_logps(model, [useful[index][0] for index in group], stage.temperature)
        terms = [useful[index][1] * (logps - logps.detach()).exp() for index, logps in zip(group, scored, strict=True)]
        yield {"loss": -torch.cat(terms).sum() / tokens}


class GrpoTrainer(WholeBatchTrainer, GRPOTrainer):
    config_class = GRPOConfig

    def __init__(self, model: Model, job: Job, stage: Grpo, scorer: Scorer) -> None:
        self.stage, self.scorer = stage, scorer
        self.silent: Counter[str] = Counter()
        """For each reward, the batches in a row in which it gave no verdict at all."""
        options = {
            "num_generations": stage.group_size,
            "per_device_train_batch_size": stage.group_size,
            "max_completion_length": stage.max_new_tokens,
            "temperature": stage.temperature,
            "generation_kwargs": {"eos_token_id": job.renderer.stop_ids, "use_cache": True},
        }
        # TRL wants a reward function, but would count a missing verdict as zero. `parts` does the scoring.
        super().__init__(model, job, options, reward_funcs=scorer.score)
        scorer.connect(self.show_life)

    def sample(self, prompts: list[list[int]]) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in prompts]
        lengths = [len(prompt) + self.stage.max_new_tokens for prompt in prompts]
        training = self.model.training
        self.model.eval()
        for group in batches_by_length(lengths, GENERATION_FACTOR * self.stage.micro_batch_tokens):
            with mixed_precision():
                sampled, _ = self._generate_single_turn([prompts[index] for index in group], None, {})
            for index, ids in zip(group, sampled, strict=True):
                # TRL cuts at the tokenizer's one end token, and a chat model has two.
                replies[index] = cut_at_stop(ids, self.job.renderer.stop_ids)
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
        gains = [gain for group in groups for gain in group]
        yield from policy_parts(self.model, list(map(Sequence.of, prompts, sampled)), gains, self.stage)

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
