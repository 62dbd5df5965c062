"""lm-eval runs a model on our own token ids through this adapter. It decodes greedily and cuts no prompt."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from lm_eval.api.model import LM

from posttrain.chat.parsing import Message, Reply
from posttrain.chat.render import Renderer, TokenSequence
from posttrain.chat.tokenizer import with_tool_prompt
from posttrain.data.messages import NEXT_QUESTION, plain_prompt
from posttrain.data.prefixes import insert_prefix, prefix_ids
from posttrain.inference.engine import InferenceEngine
from posttrain.inference.rollout import NOT_FINITE, Likelihood, Questions, Rollout, Sampling, Seeds
from posttrain.tools.episodes import Episode, EpisodeRunner, Question
from posttrain.utils.errors import DivergedError, InputError, StepError

Item = dict[str, Any]
"""An item has a `prompt`, what its kind needs for grading, and perhaps worked `examples` for a plain prompt."""


DOCUMENT_END = 256
"""Only this many characters at a document's end are taken to affect the tokens of what follows it."""


def as_prompt(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


class ChatPrompt(str):
    """This is a prompt that the template has rendered and escaped. Any other string is plain text."""

    item: Item = {}  # noqa: RUF012 - replaced, never changed


class Prompter:
    """This turns items and lm-eval's requests into token ids. It needs a tokenizer and no weights."""

    def __init__(self, renderer: Renderer, context: int | None) -> None:
        self.renderer, self.context = renderer, context
        self.thinking = False

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return ChatPrompt(self.renderer.prompt_text(chat_history, thinking=self.thinking))
        begun = self.renderer.encoder.escape(chat_history[-1]["content"])
        return ChatPrompt(self.renderer.prompt_text(chat_history[:-1]) + begun)

    def prompt_for(self, item: Item, chat: bool) -> str:
        """Return an item's prompt, as a chat or as plain text. The item's `begun`, if any, opens the answer."""
        messages, tools = item["prompt"], item.get("tools")
        if tools and not (chat and self.renderer.shows_tools):
            messages, tools = with_tool_prompt(messages, tools), None
        if not chat:
            return " ".join(filter(None, [plain_prompt(item.get("examples", []) + messages), item.get("begun")]))
        prompt = ChatPrompt(self.renderer.prompt_text(messages, tools, self.thinking))
        prompt.item = item
        return prompt

    def encode(self, prompt: str, continuation: str = "") -> list[int]:
        if isinstance(prompt, ChatPrompt):
            encoder, prefix = self.renderer.encoder, prefix_ids(prompt.item.get("vectors"), self.renderer)
            answer = encoder.escape(prompt.item.get("begun", "") + continuation)
            ids = encoder.encode(prompt) + encoder.encode(answer)
            return insert_prefix(TokenSequence.of(ids, []), prefix, self.renderer).ids if prefix else ids
        return self.renderer.plain(prompt + continuation) or [self.renderer.stop_ids[-1]]

    def encode_questions(self, document: str, questions: list[Item], chat: bool) -> Questions:
        """Encode the prompts that ask each `question` after the document, which is tokenised only once."""

        def ids(text: str, asked: Item) -> list[int]:
            item = {"prompt": as_prompt(text + asked["question"]), "begun": asked["begun"]}
            return self.encode(self.prompt_for(item, chat))

        shortened = [ids(document[-DOCUMENT_END:], each) for each in questions]
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*shortened, strict=False))))
        whole, own = ids(document, questions[0]), [each[shared:] for each in shortened]
        if whole[(start := len(whole) - len(own[0])) :] != own[0]:
            raise InputError("The model's tokenizer lets distant text change a question's tokens. Set `questions: 1`.")
        return Questions(whole[:start], own)

    def prompt_length(self, item: Item) -> int:
        """Count the tokens of the longer of an item's chat and plain prompts."""
        return max(len(self.encode(self.prompt_for(item, chat))) for chat in (False, True))

    def check_fit(self, requests: list[Any]) -> None:
        for request in requests:
            prompt, rest = request.args[0], request.args[-1]
            budget = rest["max_gen_toks"] if isinstance(rest, dict) else 0
            self.check_length(request.task_name, len(self.encode(prompt, "" if budget else rest)) + budget)

    def check_length(self, name: str, tokens: int) -> None:
        if self.context and tokens > self.context:
            raise InputError(f"An item of {name} needs {tokens} tokens, and the model's context is {self.context}.")

    def _sequence(self, prompt: str, continuation: str) -> TokenSequence:
        if not isinstance(prompt, ChatPrompt):
            # As in lm-eval's own models, a trailing space belongs to the word after it.
            prompt, continuation = prompt.rstrip(), prompt[len(prompt.rstrip()) :] + continuation
        start, ids = self.encode(prompt), self.encode(prompt, continuation)
        return TokenSequence.of(start, ids[len(start) if prompt else len(self.renderer.leading_ids) :])


class Answer(str):
    """This is the text that lm-eval scores, together with the reply that it was cut from."""

    reply: Reply
    shown: str
    """The report shows this text, which includes the reasoning and any tool calls and their results."""
    truncated: bool
    lost: str | None = None
    """This says how the episode's tools failed, if they did."""

    @property
    def entry(self) -> dict[str, Any]:
        """Return what an item's result records of its reply."""
        episode = {"lost": self.lost} if self.lost else {}
        return {"reply": self.shown, "stopped": self.reply.stopped, "truncated": self.truncated} | episode


class EvalEngine(Prompter, LM):
    """This answers lm-eval's requests with a loaded model."""

    tokenizer_name = "posttrain"

    def __init__(self, inference: InferenceEngine, renderer: Renderer, context: int | None) -> None:
        LM.__init__(self)
        Prompter.__init__(self, renderer, context)
        self.inference = inference
        self.episode_runner: EpisodeRunner | None = None
        """A task that has tools sets this, so that the model's calls are carried out."""
        self.temperature = 0.0
        self.heartbeat: Callable[[], None] = lambda: None

    def loglikelihood(self, requests: list[Any]) -> list[Likelihood]:
        self.check_fit(requests)
        # The choices of one question share its prompt.
        batches = defaultdict(list)
        for index, request in enumerate(requests):
            batches[request.args[0]].append(index)
        groups = [[self._sequence(*requests[index].args) for index in indices] for indices in batches.values()]
        found: dict[int, Likelihood] = {}
        for indices, scores in zip(batches.values(), self.inference.score(groups, self.heartbeat), strict=True):
            found |= zip(indices, scores, strict=True)
        if not all(math.isfinite(logp) for logp, _ in found.values()):
            raise DivergedError("The model gives log-probs that are not finite.")
        return [found[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise InputError("Perplexity tasks have no score from 0 to 1 for each item, so they cannot be gated.")

    def generate_until(self, requests: list[Any]) -> list[Answer]:
        self.check_fit(requests)
        batches = defaultdict(list)
        for index, request in enumerate(requests):
            prompt, options = request.args
            until = options.get("until") or []
            until = (until,) if isinstance(until, str) else tuple(filter(None, until))
            batches[until, options["max_gen_toks"], isinstance(prompt, ChatPrompt)].append(index)
        answers: dict[int, Answer] = {}
        for settings, indices in batches.items():
            prompts = [requests[index].args[0] for index in indices]
            answers |= zip(indices, self._answers(prompts, *settings), strict=True)
        return [answers[index] for index in range(len(requests))]

    def _answers(self, prompts: list[Any], until: tuple[str, ...], budget: int, chat: bool) -> list[Answer]:
        # A stop string inside reasoning must not end a chat reply, so there it cuts only the answer.
        seeds = Seeds(0, tuple(range(len(prompts))), ()) if self.temperature else None
        sampling = Sampling(self.renderer.stop_ids, budget, self.temperature, until=() if chat else until, seeds=seeds)
        encoded, sample = list(map(self.encode, prompts)), partial(self.inference.sample, tick=self.heartbeat)
        if self.episode_runner:
            run = partial(self.episode_runner.run, sample=sample, tick=self.heartbeat)
            questions = [Question(ids, prompt.item) for ids, prompt in zip(encoded, prompts, strict=True)]
            rollouts = run(questions, sampling)
            # A gate needs every item's verdict, so an episode that was lost gets a second try.
            lost = [place for place, each in enumerate(rollouts) if isinstance(each, Episode) and each.lost]
            for place, again in zip(lost, run([questions[i] for i in lost], sampling.for_prompts(lost)), strict=True):
                rollouts[place] = again
        else:
            rollouts = sample(encoded, sampling)
        return [self._answer(*pair, until, chat) for pair in zip(encoded, rollouts, strict=True)]

    def ask(self, documents: list[Questions], budget: int, chat: bool) -> list[list[Answer]]:
        """Answer each document's questions."""
        until = () if chat else (NEXT_QUESTION,)
        found = self.inference.ask(documents, Sampling(self.renderer.stop_ids, budget, 0, until=until), self.heartbeat)
        return [
            [
                self._answer(document + own, rollout, until, chat)
                for own, rollout in zip(questions, rollouts, strict=True)
            ]
            for (document, questions), rollouts in zip(documents, found, strict=True)
        ]

    def _answer(self, prompt: list[int], rollout: Rollout, until: tuple[str, ...], chat: bool) -> Answer:
        if fault := rollout.fault:
            failure = DivergedError if fault == NOT_FINITE else StepError
            raise failure(f"A reply could not be generated, because {fault}.")
        reply = rollout.reply if isinstance(rollout, Episode) else self.renderer.reply(prompt, rollout.ids)
        ends = [reply.answer.index(stop) for stop in until if stop in reply.answer]
        cut = reply.answer[: min(ends, default=None)]
        answer = Answer(cut)
        # Plain text ends at a stop string. Whether a stop token pads it after that depends on its batch.
        stopped = reply.stopped or (not chat and any(stop in reply.text for stop in until))
        answer.reply = replace(reply, answer=cut, text=reply.text if chat else cut, stopped=stopped)
        answer.shown, answer.truncated = answer.reply.text, not (stopped or ends)
        if isinstance(rollout, Episode):
            answer.shown = self.renderer.encoder.decode(rollout.sequence.ids[rollout.sequence.mask.index(True) :])
            answer.lost = rollout.lost
        return answer
