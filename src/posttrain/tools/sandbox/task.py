"""A task says how an episode's container is set up and tested, whichever format it was published in."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from posttrain.data.harbor import Files, unpack
from posttrain.recipe.tools import SandboxTool
from posttrain.utils.errors import RowError
from posttrain.utils.files import hash_json

DEFAULT_WORKDIR = "/app"
# Python and pytest run these without being asked, so through them an agent could decide what the tests report.
TEST_SETUP = ["conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "__pycache__"]
TEST_SETUP += ["sitecustomize.py", "usercustomize.py"]


def _stay_inside(files: Files) -> Files:
    for path in map(PurePosixPath, files):
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise ValueError(f"'{path}' is not a relative path inside the task's folder")
        if any(str(parent) in files for parent in path.parents):
            raise ValueError(f"'{path}' lies inside another file")
    return files


TaskFiles = Annotated[Files, AfterValidator(_stay_inside)]


class Task(BaseModel):
    model_config = ConfigDict(frozen=True)

    image: str | None = None
    build: list[str | TaskFiles] = Field(default_factory=list)
    """These shell lines, and these files for the root folder, make the task's own image from `image`."""
    workdir: str | None = None
    """The agent can write here, and only this folder reaches the tests. By default it is the image's."""
    files: TaskFiles = Field(default_factory=dict)
    preamble: str = ""
    """Every shell runs this first."""
    setup: str = ""
    """This runs once before the agent's first command."""
    hidden: list[str] = Field(default_factory=list)
    """The agent sees these folders of the image as empty."""

    protected: list[str] = TEST_SETUP
    """Files and folders with these names are put back as they were before the tests run."""
    restored: list[str] = Field(default_factory=list)
    """So are these paths."""
    tests: TaskFiles = Field(default_factory=dict)
    """These files are in /tests while the tests run."""
    test_command: str
    verdict: Literal["status", "harbor", "swe-gym", "r2e-gym"] = "status"
    expected: dict[str, str] = Field(default_factory=dict)
    """This maps tests to what their verdict must be, in a format that lists them."""

    solution: TaskFiles = Field(default_factory=dict)
    """These files are in /solution for `solve_command`, and an agent never sees them."""
    solve_command: str = ""

    episode_timeout: float = Field(default=1800, gt=0)
    test_timeout: float = Field(default=600, gt=0)
    memory: float = Field(default=4, gt=0)

    def with_settings(self, tool: SandboxTool) -> "Task":
        given = tool.dump(include={"episode_timeout", "test_timeout", "memory", "protected"}, exclude_none=True)
        return self.model_copy(update=given)

    @property
    def image_key(self) -> str:
        """Name the task's entry among the fetched images, by the image that it asks for."""
        return hash_json([self.image, self.build, self.workdir])[:24]

    def image_under(self, tool: SandboxTool) -> str:
        if not (image := tool.images.get(self.image or "", self.image or tool.image)):
            raise RowError("it names no image. Give the sandbox an `image`")
        return image


class TaskImage(BaseModel):
    """This is a fetched image, with what a task's container needs to know of it."""

    file: str
    """The file lies in the site's folder of task images, and has the same name wherever it is fetched."""
    size: int = Field(default=0, exclude=True)
    workdir: str
    filled: bool
    """The image has files in `workdir`."""


def write_files(files: Files, folder: Path) -> None:
    """Write into a folder that no agent has had, and that therefore holds none of its links."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(unpack(file))
        path.chmod(0o755 if file[0] else 0o644)
