"""Render conversations as token ids and loss masks, through the model's own chat template."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from posttrain.chat import tokenizer as chat_tokenizer
from posttrain.chat.parsing import OPEN, Message, Reply, calls_round_trip, final_answer, read_calls
from posttrain.chat.tokenizer import Encoder, compile_template, declared_stop_ids, leading_ids, template_for
from posttrain.utils.errors import TOO_LONG, InputError, RowError

ToolDefinitions = list[dict[str, Any]] | None

OTHER_TEMPLATE = "In a recipe, `chat_template: qwen3.5` gives it one that has."
_QUESTION = {"role": "user", "content": "Question"}
_OWN_CODE = "it needs code of its own (auto_map), and posttrain never runs a model's code."


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    mask: list[bool]
    """The mask is true for the tokens that carry loss."""

    @classmethod
    def of(cls, prompt: list[int], reply: list[int]) -> "TokenSequence":
        return cls.after(len(prompt), prompt + reply)

    @classmethod
    def after(cls, prompt: int, ids: list[int]) -> "TokenSequence":
        """Put loss on all but the first `prompt` tokens. The ids are not copied, as there may be millions."""
        return cls(ids, list(chain(repeat(False, prompt), repeat(True, len(ids) - prompt))))


class Renderer:
    def __init__(self, folder: Path, tokenizer: Any = None) -> None:
        try:
            self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            # transformers would advise an option that posttrain does not have.
            cause = _OWN_CODE if "trust_remote_code" in str(error) else error
            raise InputError(f"The model's tokenizer cannot be loaded: {cause}") from None
        self.encoder = Encoder(self.tokenizer)
        if self.encoder.decode(self.encoder.encode("A test")).strip() != "A test":
            raise InputError("The model's tokenizer does not give back the text that it encodes. Check its files.")
        self.template = template_for(self.tokenizer)
        self._compiled = compile_template(self.template, self.tokenizer.special_tokens_map)
        self.leading_ids = leading_ids(self.tokenizer)
        self.turn_end = self._find_turn_end()
        stops = [self.encoder.control[self.turn_end], self.tokenizer.eos_token_id, *declared_stop_ids(folder)]
        self.stop_ids: list[int] = [id for id in dict.fromkeys(stops) if id is not None]
        self.end_of_text = self.stop_ids[-1]

    @property
    def template_ids(self) -> list[int]:
        """Return the control tokens that the template writes, which a base model has seen rarely or never."""
        used = {self.turn_end, *self.encoder.control_pattern.findall(self.template)}
        return sorted(self.encoder.control[token] for token in used)

    def prompt_text(self, messages: list[Message], tools: ToolDefinitions = None, thinking: bool = False) -> str:
        """Return the escaped prompt for the next assistant turn, ready for `encoder.encode`."""
        return self._render(*self._escaped(messages, tools), thinking, add_generation_prompt=True)

    def prompt(
        self, messages: list[Message], tools: ToolDefinitions = None, thinking: bool = False, limit: int | None = None
    ) -> list[int]:
        return self._encode(self.prompt_text(messages, tools, thinking), limit)

    def plain(self, text: str) -> list[int]:
        """Encode text outside any conversation, as a base model saw it in pretraining."""
        return self.leading_ids + self.encoder.encode(self.encoder.escape(text))

    def document(self, text: str, limit: int | None = None) -> TokenSequence:
        """Encode plain text to train on, and append the end-of-text token."""
        if self.encoder.control_pattern.match(text.lstrip()):
            raise RowError("the text is a chat that a template has rendered: give its messages")
        ids = [*self.leading_ids, *self._encode(self.encoder.escape(text), limit), self.end_of_text]
        if limit and len(ids) > limit:
            raise RowError(TOO_LONG)
        return TokenSequence.after(1, ids)

    def sequences(
        self, messages: list[Message], tools: ToolDefinitions = None, start: int = 0, limit: int | None = None
    ) -> list[TokenSequence]:
        """Encode every assistant turn from `start` on, each after exactly the prompt that inference would build.

        Turns share a sequence while each prompt extends the tokens so far. Qwen3.5 rewrites earlier turns after a new
        user message, so a new sequence begins there.
        """
        messages, tools = self._escaped(messages, tools)
        learned = [i for i in range(start, len(messages)) if messages[i]["role"] == "assistant"]
        learned = [i for i in learned if messages[i].get("weight", 1)]
        # The last turn is the likeliest to be too long, so it is tried first.
        turns = [self._turn(messages[:index], messages[index], tools, limit) for index in reversed(learned)]
        sequences: list[TokenSequence] = []
        for turn in reversed(turns):
            if sequences and turn.ids[: len(sequences[-1].ids)] == sequences[-1].ids:
                earlier = sequences.pop().mask
                turn = TokenSequence(turn.ids, earlier + turn.mask[len(earlier) :])
            sequences.append(turn)
        return sequences

    @cached_property
    def _user_header(self) -> list[int]:
        """Return the tokens that open a user's turn, as the second one has them, where no system prompt adjoins."""
        turns = [_QUESTION, {"role": "assistant", "content": "Answer"}, {"role": "user", "content": "PROBE"}]
        return self.encoder.encode(self.prompt_text(turns).partition("PROBE")[0].rpartition(self.turn_end)[2].lstrip())

    def first_user_token(self, ids: list[int]) -> int:
        """Return where the text of the user's first message begins."""
        header = self._user_header[:-1] or self._user_header  # Its last token may have merged with the text.
        if (at := next((at for at in range(len(ids)) if ids[at : at + len(header)] == header), None)) is None:
            raise RowError("it has no user's message to hold the placeholders of its prefix")
        return at + len(header) + (ids[at : at + len(header) + 1] == self._user_header)

    @cached_property
    def shows_tools(self) -> bool:
        return "PROBE" in self.prompt_text([_QUESTION], [{"name": "PROBE", "description": "", "parameters": {}}])

    def after_calls(self, results: list[str], thinking: bool) -> list[int]:
        """Return the tokens between a turn of tool calls and the next turn. The turn itself stays as sampled."""
        rest = self._with_results(results, thinking).partition("PROBE")[2].partition(self.turn_end)[2]
        return self.encoder.encode(rest)

    def check_tool_use(self) -> None:
        text = self._with_results(["RESULT"], thinking=False) if self.shows_tools else ""
        if not (read_calls(text) and "RESULT" in text):
            raise InputError(
                f"The model's chat template has no place for tools, or writes no <tool_call> tags. {OTHER_TEMPLATE}"
            )

    def check_thinking(self) -> None:
        """A template without the switch passes if it always opens a think block."""
        if not (self.can_think or self.opens_reasoning(self.prompt([_QUESTION]))):
            raise InputError(f"`thinking` is true, and the model's chat template has no such mode. {OTHER_TEMPLATE}")

    def _with_results(self, results: list[str], thinking: bool) -> str:
        call = {"type": "function", "function": {"name": "PROBE", "arguments": {}}}
        messages: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return self.prompt_text(messages + [{"role": "tool", "content": result} for result in results], None, thinking)

    @property
    def can_think(self) -> bool:
        return self.prompt_text([_QUESTION], thinking=True) != self.prompt_text([_QUESTION], thinking=False)

    def reply(self, prompt: list[int], generated: list[int]) -> Reply:
        stopped = bool(generated) and generated[-1] in self.stop_ids
        text = self.encoder.decode(generated[:-1] if stopped else generated)
        return Reply.of(text, stopped, self.opens_reasoning(prompt))

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return self.encoder.decode([id for id in prompt[-8:] if id >= 0]).rstrip().endswith(OPEN)

    def save(self, folder: Path) -> None:
        pad = self.tokenizer.pad_token or self.tokenizer.eos_token or self.turn_end
        chat_tokenizer.save_chat_settings(folder, self.template, self.turn_end, pad, self.stop_ids)

    def _encode(self, escaped: str, limit: int | None) -> list[int]:
        if limit and self.encoder.far_exceeds(escaped, limit):
            raise RowError(TOO_LONG)
        ids = self.encoder.encode(escaped)
        if limit and len(ids) > limit:
            raise RowError(TOO_LONG)
        return ids

    def _turn(
        self, history: list[Message], message: Message, tools: ToolDefinitions, limit: int | None
    ) -> TokenSequence:
        reasoning = message.get("reasoning_content", "").strip()
        prompt = self._render(history, tools, bool(reasoning), add_generation_prompt=True)
        whole = self._render([*history, message], tools, bool(reasoning), add_generation_prompt=False)
        end = whole.rfind(self.turn_end)
        if not whole.startswith(prompt) or end < len(prompt):
            raise RowError("the chat template renders a reply after another prompt than it generates from")
        reply = whole[len(prompt) : end + len(self.turn_end)]
        made = [call["function"] for call in message.get("tool_calls", [])]
        if any(part not in reply for part in [reasoning, *(call["name"] for call in made)]):
            raise RowError(
                "the chat template has no place for reasoning or tool calls, as `chat_template: qwen3.5` has"
            )
        if made and not calls_round_trip(final_answer(reply), made):
            raise RowError("a tool call holds text that would end it early, such as </parameter>")
        ids, prompt_ids = self._encode(prompt + reply, limit), self.encoder.encode(prompt)
        if ids[: len(prompt_ids)] == prompt_ids:
            return TokenSequence.after(len(prompt_ids), ids)
        # Some tokenizers merge across the boundary, where generation cannot.
        return TokenSequence.of(prompt_ids, self._encode(reply, limit and max(1, limit - len(prompt_ids))))

    def _escaped(self, messages: list[Message], tools: ToolDefinitions) -> tuple[list[Message], ToolDefinitions]:
        escape = self.encoder.escape
        escaped = [
            {key: escape(value, key != "tool_calls" and turn["role"] == "assistant") for key, value in turn.items()}
            for turn in messages
        ]
        return escaped, escape(chat_tokenizer.openai_tools(tools or [])) or None

    def _render(
        self, escaped: list[Message], tools: ToolDefinitions, thinking: bool, add_generation_prompt: bool
    ) -> str:
        try:
            options = {"add_generation_prompt": add_generation_prompt, "enable_thinking": thinking}
            return self._compiled(messages=escaped, tools=tools, documents=None, **options)
        except (TemplateError, TypeError) as error:
            raise RowError(f"the chat template refuses it: {error}") from None

    def _find_turn_end(self) -> str:
        probe = [_QUESTION, {"role": "assistant", "content": "ANSWER"}]
        try:
            after = self._render(probe, None, False, add_generation_prompt=False).partition("ANSWER")[2]
        except RowError as error:
            raise InputError(f"The model cannot render a question and its answer: {error}") from None
        if not (found := self.encoder.control_pattern.search(after)):
            raise InputError("The model's chat template ends no reply with a special token, so none could stop.")
        return found[0]
