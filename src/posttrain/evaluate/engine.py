"""A model as lm-eval sees it, working on our own token ids. It decodes greedily and never cuts a prompt."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain, islice
from typing import Any

import torch
from lm_eval.api.model import LM

from posttrain.chat.render import Renderer
from posttrain.errors import InputError, StepError
from posttrain.evaluate.prompts import ChatPrompt, Prompter
from posttrain.model.batches import batches_by_length
from posttrain.model.forward import Forward
from posttrain.model.generate import generate
from posttrain.model.load import Model


class Answer(str):
    """The text that lm-eval scores, with how it came about."""

    reply: str
    stopped: bool


class Engine(Prompter, LM):
    def __init__(self, model: Model, renderer: Renderer, context: int | None, batch_tokens: int) -> None:
        LM.__init__(self)
        Prompter.__init__(self, renderer, context)
        self.model, self.batch_tokens = model.eval(), batch_tokens
        self.progress: Callable[[int, int], None] = lambda done, total: None

    @property
    def tokenizer_name(self) -> str:
        return "posttrain"

    @torch.no_grad()
    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        self.check_fit(requests)
        sequences = [self._sequence(*request.args) for request in requests]
        # The choices of one question share its prompt.
        forward, alike = Forward(self.model, self.batch_tokens), defaultdict(list)
        for index, request in enumerate(requests):
            alike[request.args[0]].append(index)
        trees = [tree for indices in alike.values() for tree in forward.trees([sequences[index] for index in indices])]
        order = chain.from_iterable(alike.values())
        members = [list(islice(order, len(tree.sequences))) for tree in trees]
        results: dict[int, tuple[float, bool]] = {}
        for group, _weight in forward.micro_batches(trees):
            logps, _, likeliest, _ = forward.score([trees[place] for place in group])
            if not logps.isfinite().all():
                raise StepError("The model gives log-probs that are not finite.")
            indices = [index for place in group for index in members[place]]
            counts = [count for place in group for count in trees[place].counts]
            for index, part, greedy in zip(indices, logps.split(counts), likeliest.split(counts), strict=True):
                results[index] = (part.sum().item(), bool(greedy.all()))
            self.progress(len(results), len(requests))
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise InputError("Perplexity tasks have no score from 0 to 1 for each item, so they cannot be gated.")

    def generate_until(self, requests: list[Any]) -> list[Answer]:
        self.check_fit(requests)
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            prompt, options = request.args
            until = options.get("until") or []
            until = (until,) if isinstance(until, str) else tuple(filter(None, until))
            alike[until, options["max_gen_toks"], isinstance(prompt, ChatPrompt)].append(index)
        answers: dict[int, Answer] = {}
        for (until, budget, chat), indices in alike.items():
            prompts = [self._encode(requests[index].args[0]) for index in indices]
            lengths = [len(prompt) + budget for prompt in prompts]
            for group in batches_by_length(lengths, self.batch_tokens):
                batch = self._answers([prompts[position] for position in group], until, budget, chat)
                answers |= {indices[position]: answer for position, answer in zip(group, batch, strict=True)}
                self.progress(len(answers), len(requests))
        return [answers[index] for index in range(len(requests))]

    def _answers(self, prompts: list[list[int]], until: tuple[str, ...], budget: int, chat: bool) -> list[Answer]:
        def finished(ids: list[int]) -> bool:
            tail = self.renderer.encoder.decode(ids[-32:])
            return any(stop in tail for stop in until)

        # A stop string inside reasoning must not end a chat reply, so there it cuts only the answer.
        early = finished if until and not chat else None
        generated = generate(self.model, prompts, self.renderer.stop_ids, budget, finished=early)
        answers = []
        for reply in map(self.renderer.reply, prompts, generated):
            ends = [reply.answer.index(stop) for stop in until if stop in reply.answer]
            answer = Answer(reply.answer[: min(ends, default=None)])
            answer.reply, answer.stopped = (reply.text, reply.stopped) if chat else (str(answer), reply.stopped)
            answers.append(answer)
        return answers
