"""Define the settings of the tools that a model can call."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, model_validator

from posttrain.recipe.common import Count, OneOrMany, Positive, Settings, Text, Variable, as_list, by_kind
from posttrain.recipe.paths import CodePath, DocumentsPath, PathMark, Shorthand, map_paths
from posttrain.recipe.rewards import expand_shorthand, expand_word, without_secrets
from posttrain.recipe.source import Where

TaskImage = Annotated[Text, PathMark("image", lambda text, settings: text.endswith(".sif"))]
Seconds = Annotated[Positive, Field(le=86400)]


class Tool(Settings):
    built_in: ClassVar[bool] = True
    """A built-in tool answers at once, so episodes that have no others keep in step and sample in whole batches."""

    kind: str
    """The kind of tool. By default it is `function` if there is a `path`."""
    where: Where = Field(default_factory=dict)
    """The conditions on the rows that are offered the tool. By default all rows are offered it."""
    timeout: Annotated[Positive, Field(le=3600)] = 10
    """The time limit for one call, in seconds."""
    max_output: Count = 2000
    """The most characters in one result. The rest is cut, and the model is told so."""

    def identity(self) -> dict[str, Any]:
        """Return the settings that go into keys. Files are keyed by their content, not their path."""
        return self.dump(exclude_defaults=True, exclude={"path", "documents", "workers"})


class Search(Tool):
    documents: DocumentsPath
    """The file, folder or glob of the texts to search."""
    results: Annotated[Count, Field(le=20)] = 3
    """The number of passages in one result."""


class FunctionTool(Tool):
    """The tool is a user's function, or a class whose public methods are the tools."""

    built_in = False

    path: CodePath
    """The Python file that holds the tool, written as `file.py` or `file.py:name`."""
    function: str | None = None
    """The name of the function or class, unless `path` gives it."""
    live: bool = False
    """If true, each episode's instance of the class stays in a process of its own, so it can hold a connection."""
    workers: Annotated[Count, Field(le=1024)] | None = None
    """The most calls, or `live` episodes, that a training process has under way, each in a process of its own. By
    default that is 8 calls, or its share of the node's cores if that is more, and 64 episodes."""


class SandboxTool(Tool):
    """The model gets a shell and a file editor in a container, and the task's hidden tests give the reward."""

    built_in = False

    timeout: Annotated[Positive, Field(le=3600)] = 120
    max_output: Count = 8000
    image: TaskImage | None = None
    """The image of the tasks that name none, as a Docker reference or a `.sif` file."""
    images: dict[Text, TaskImage] = Field(default_factory=dict)
    """This maps images that tasks name to those that are used in their place."""
    episode_timeout: Seconds | None = None
    """The time limit for all of an episode's calls together, in seconds. By default it is the task's, or 1,800."""
    test_timeout: Seconds | None = None
    """The time limit for the tests, in seconds. By default it is the task's, or 600."""
    memory: Positive | None = None
    """The most memory that an episode's processes may hold, in GiB. By default it is the task's, or 4."""
    processes: Annotated[Count, Field(ge=8)] = 256
    """The most processes and threads that an episode may have at once."""
    disk: Positive = 2
    """The most that an episode may add to its files, in GiB."""
    cores: Count = 1
    """The number of cores on which an episode's processes run. Other episodes may share them."""
    protected: list[Text] | None = None
    """Patterns of the file names that are put back as they were before the tests run. The default depends on the task's
    format."""
    tests_online: bool = False
    """If true, the tests can use the network, and so can any of the model's code that they run."""

    def identity(self) -> dict[str, Any]:
        return dict(map_paths(super().identity(), SandboxTool, lambda path, mark: None))


class ServedTool(Tool):
    built_in = False

    timeout: Annotated[Positive, Field(le=3600)] = 60
    version: Text | None = None
    """Your own name for what the server does. If it is given, it stands in keys for the server's address or command, so
    that the server can move. Change it when the server changes."""

    def identity(self) -> dict[str, Any]:
        return self.dump(
            exclude_defaults=True, exclude={"token_env", "pass_env", *(("url", "command") if self.version else ())}
        )


class McpTool(ServedTool):
    """The tools are those of an MCP server. Each episode has a session of its own."""

    command: Annotated[list[Text], Field(min_length=1)] | None = None
    """The program and arguments of a server that speaks over its standard input and output."""
    url: Annotated[str, AfterValidator(without_secrets)] | None = None
    """The address of a server that speaks streamable HTTP, in place of `command`."""
    token_env: Variable | None = None
    """The environment variable that holds the server's bearer token."""
    pass_env: list[Variable] = Field(default_factory=list)
    """The environment variables that a `command` gets, such as its API key. They are treated as secrets."""
    only: list[Text] = Field(default_factory=list)
    """The names of the server's tools that are offered. By default all are."""

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        if self.token_env and not self.url:
            raise ValueError("token_env is for a `url`")
        return self


class OpenEnvTool(ServedTool):
    """The model acts in an environment that an OpenEnv server holds, and earns the sum of its steps' rewards."""

    url: Annotated[str, AfterValidator(without_secrets)]
    """The server's address."""
    reward_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The lowest and the highest sum of rewards, which become 0 and 1. An evaluation takes them to be those already,
    and clips any sum beyond them."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must go from the lowest sum to the highest")
        return self


TOOL_KINDS: dict[str, type[Tool]] = {"calculator": Tool, "search": Search, "function": FunctionTool}
TOOL_KINDS |= {"sandbox": SandboxTool, "mcp": McpTool, "openenv": OpenEnvTool}

AnyTool = Annotated[
    SerializeAsAny[Tool], by_kind(TOOL_KINDS), BeforeValidator(expand_shorthand), Shorthand(expand_word)
]
ToolList = Annotated[list[AnyTool], OneOrMany, Shorthand(as_list)]
Turns = Annotated[Count, Field(ge=2, le=500)]
MAX_TURNS = 4


def has_sandbox(tools: list[Tool]) -> bool:
    return any(isinstance(tool, SandboxTool) for tool in tools)
