"""Define the settings of rewards, and the short forms that tools share with them.

Only the kinds of reward that the host must know are here. The others are in `rewards/kinds`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from posttrain.recipe.common import (
    Count,
    Name,
    Number,
    OneOrMany,
    OrFlag,
    Positive,
    Settings,
    Variable,
    Whole,
    as_list,
    by_kind,
    validate_model_name,
)
from posttrain.recipe.paths import CodePath, PathMark, Shorthand, map_paths
from posttrain.recipe.source import Where

FUNCTION = re.compile(r"(?P<path>.+\.py)(?::(?P<function>\w+))?", re.DOTALL)


class Reward(Settings):
    not_in_key: ClassVar[set[str]] = {"timeout"}
    """These settings are in no key, so they can be changed to resume a stage that has stopped."""

    kind: str
    """The kind of reward. By default it is `function` if there is a `path`, and otherwise the `name`."""
    name: Name | None = None
    """The reward's name in the metric `reward/NAME` and in a row's `reward` column. By default it is the kind."""
    weight: float = 1
    """The reward's weight in a reply's total. It may be negative."""
    where: Where = Field(default_factory=dict)
    """The conditions on the rows to score. By default every row that has what the reward needs is scored."""
    timeout: Annotated[Positive, Field(le=86400)] = 10
    """The time limit for scoring one reply, in seconds."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    def identity(self) -> dict[str, Any]:
        """Return the settings that go into keys. A file or a served model is keyed by its content, not its path."""
        settings = map_paths(self.dump(exclude_defaults=True), type(self), lambda path, mark: None)
        return {key: value for key, value in settings.items() if key not in self.not_in_key}


class FunctionReward(Reward):
    not_in_key = Reward.not_in_key | {"path"}

    path: CodePath
    """The Python file that holds the function, written as `file.py` or `file.py:name`."""
    function: str | None = None
    """The function's name, unless `path` gives it."""

    @property
    def label(self) -> str:
        return self.name or self.function or self.kind


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be an address such as http://node:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("is recorded with the run, so it may hold no password or query. Use key_env for a key")
    return url


class Serving(Settings):
    devices: Annotated[Count, Field(le=8)] = 1
    """The number of GPUs that are reserved for the judge."""
    max_length: Count = 8192
    """The most tokens in the judge's prompt and answer together."""


class Judge(Reward):
    not_in_key = Reward.not_in_key | {"base_url", "key_env", "workers", "retries", "max_calls", "serve"}

    model: Annotated[str, PathMark("model", lambda text, judge: judge.get("serve") not in (None, False))]
    """The name of the judge's model on its server."""
    serve: Annotated[Serving | None, OrFlag] = None
    """If set, the job itself serves `model`, a Hub id or a folder, with vLLM."""
    api: Literal["openai", "anthropic"] = "openai"
    """The server's API. `openai` covers any compatible server, such as vLLM's."""
    base_url: Annotated[str, AfterValidator(without_secrets)] | None = None
    """The server's address. By default it is OpenAI's or Anthropic's, according to `api`."""
    key_env: Variable | None = None
    """The environment variable that holds the API key. By default it is `OPENAI_API_KEY` or `ANTHROPIC_API_KEY`. With a
    `base_url`, a key is sent only if this is given."""
    mode: Literal["score", "rank"] = "score"
    """`score` asks about each reply. `rank` asks once for a group, in shuffled order, and gives each reply the share of
    the others that it beats."""
    prompt: str | None = None
    """The judge's prompt, with `{reply}`, or `{replies}` for ranking, and any of `{prompt}`, `{answer}` and `{scale}`.
    A line on how to answer is added. By default it asks for correctness, then helpfulness."""
    scale: Positive = 10
    """The highest score that the judge can give. Each score is divided by it."""
    max_tokens: Count = 1024
    """The most tokens in the judge's answer."""
    temperature: Number | None = None
    """The judge's sampling temperature. By default the server chooses it."""
    workers: Annotated[Count, Field(le=1024)] = 8
    """The number of concurrent requests."""
    timeout: Annotated[Positive, Field(le=86400)] = 60
    """The time limit for one request, in seconds."""
    retries: Annotated[Whole, Field(le=20)] = 4
    """The number of retries after a time-out, throttling, a server error or an unreadable answer. Waits double from 0.5
    s. `Retry-After` holds back all workers for up to 300 s, and a longer one gives no verdict."""
    max_calls: Count | None = None
    """The most requests that one step of the run may make, retries included."""

    @model_validator(mode="after")
    def _check_prompt_and_server(self) -> Self:
        needed = "reply" if self.mode == "score" else "replies"
        named = set(re.findall(r"\{(\w+)\}", self.prompt or f"{{{needed}}}"))
        if needed not in named or named - {needed, "prompt", "answer", "scale"}:
            raise ValueError(f"prompt must hold {{{needed}}}, and may hold {{prompt}}, {{answer}} and {{scale}}")
        if self.serve and (self.base_url or self.key_env or self.api != "openai"):
            raise ValueError("a judge that the job serves takes no base_url, key_env or api")
        if self.serve:
            validate_model_name(self.model)
        if self.serve and self.max_tokens >= self.serve.max_length:
            raise ValueError("max_tokens leaves no room for the question within serve.max_length")
        return self

    @property
    def key_variable(self) -> str:
        return self.key_env or f"{self.api.upper()}_API_KEY"

    @property
    def needs_key(self) -> bool:
        """Return whether an API key is required. A self-hosted server usually needs none."""
        return bool(self.key_env or not (self.base_url or self.serve))


def judge_devices(rewards: Sequence[Reward]) -> int:
    return sum(each.serve.devices for each in rewards if isinstance(each, Judge) and each.serve)


class _Kinds(Mapping[str, type[Reward]]):
    """This maps each module in `rewards/kinds` to its settings, and imports it only once a recipe names it."""

    package = "posttrain.rewards.kinds"

    @cached_property
    def _names(self) -> list[str]:
        return [module.name for module in iter_modules(import_module(self.package).__path__)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, kind: str) -> type[Reward]:
        return self.grader(kind).schema

    def grader(self, kind: str) -> Any:
        if kind not in self._names:
            raise KeyError(kind)
        return import_module(f"{self.package}.{kind}").Implementation


REWARD_KINDS = _Kinds()


def expand_word(reward: Any) -> Any:
    """Expand a reward or tool that is written as one word: `file.py:name` is a function, and any other word a kind."""
    return {"path" if FUNCTION.fullmatch(reward) else "kind": reward} if isinstance(reward, str) else reward


def expand_shorthand(reward: Any) -> Any:
    """Give a reward or tool its `kind`, and split `file.py:name` into `path` and `function`."""
    if not isinstance(reward := expand_word(reward), dict):
        return reward
    if "path" in reward and (found := FUNCTION.fullmatch(str(reward["path"]))) and found["function"]:
        reward = reward | found.groupdict()
    if not (kind := reward.get("kind") or ("function" if "path" in reward else reward.get("name"))):
        raise ValueError("needs a kind, as in {kind: math, weight: 2}")
    return reward | {"kind": kind}


def _with_unique_names(rewards: list[Reward]) -> list[Reward]:
    seen: Counter[str] = Counter()
    named = []
    for reward in rewards:
        seen[reward.label] += 1
        number = seen[reward.label]
        named.append(reward.model_copy(update={"name": f"{reward.label}-{number}"}) if number > 1 else reward)
    if len({reward.label for reward in named}) < len(named):
        raise ValueError("give each reward a name of its own")
    return named


AnyReward = Annotated[
    SerializeAsAny[Reward],
    by_kind(REWARD_KINDS, "function"),
    BeforeValidator(expand_shorthand),
    Shorthand(expand_word),
]
OptionalRewards = Annotated[list[AnyReward], OneOrMany, Shorthand(as_list), AfterValidator(_with_unique_names)]
Rewards = Annotated[
    list[AnyReward], OneOrMany, Shorthand(as_list), Field(min_length=1), AfterValidator(_with_unique_names)
]
