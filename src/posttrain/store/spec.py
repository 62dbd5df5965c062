"""A step is a function from settings and input folders to one output folder, which is named by its key."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from posttrain.store.kinds import kind_of
from posttrain.utils.errors import InputError
from posttrain.utils.files import hash_json, read_json

FORMAT = 1
"""Step specs, manifests and locks are stored in this version of their format."""


class Record(BaseModel):
    """A record is stored as JSON. Fields from a later version are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        check_format(record := read_json(path), path)
        return cls.model_validate(record)


def check_format(record: dict[str, Any], what: object) -> None:
    if record.get("format", FORMAT) > FORMAT:
        raise InputError(f"{what} has format {record['format']}, and this posttrain reads {FORMAT}. Upgrade it.")


class Needs(Record):
    judge_devices: int = 0
    vllm: bool = False
    verl: bool = False
    sandboxes: bool = False

    @property
    def vllm_image(self) -> bool:
        """Return whether the step needs the vllm image. For a step that evaluates, the eval image can stand in."""
        return bool(self.judge_devices or self.vllm or self.verl)


def key_of(kind: str, revision: int, keyed_by: dict[str, Any], inputs: dict[str, str]) -> str:
    return hash_json({"kind": kind, "revision": revision, "inputs": inputs} | keyed_by)


def id_of(kind: str, key: str) -> str:
    return f"{kind}-{key[:20]}"


class Step(Record):
    name: str
    """The name is shown to people, such as `sft.train`."""
    stage: str
    kind: str
    revision: int
    key: str
    keyed_by: dict[str, Any] | None = None
    """The key hashes this besides the kind, revision and inputs. A step without it adopts no result."""
    settings: dict[str, Any]
    inputs: dict[str, str] = Field(default_factory=dict)
    """This maps each input to the id of the step that makes it."""
    gate: str | None = None
    """The gate with this id must pass before the step runs."""
    more_gates: list[str] = Field(default_factory=list)
    """A merge has one gate for each stage that it takes."""
    branch: str | None = None
    """Steps of different branches can run side by side."""
    reads: list[str] = Field(default_factory=list)
    """These files lie outside the work folder, so they must be bound into the image."""
    needs: Needs = Field(default_factory=Needs)
    linked: bool = True
    """The result is linked from its stage's folder, unless it is a judge's model or the like."""
    adopt_only: bool = False
    """The step's job has no GPU, since it is expected to adopt a stored result."""

    @property
    def id(self) -> str:
        return id_of(self.kind, self.key)

    def id_with(self, inputs: dict[str, str], revision: int | None = None) -> str:
        """Return the id that the step would have with these inputs, and perhaps another revision."""
        if self.keyed_by is None:
            return self.id
        return id_of(self.kind, key_of(self.kind, revision or self.revision, self.keyed_by, inputs))

    @property
    def gates(self) -> list[str]:
        return [*filter(None, [self.gate]), *self.more_gates]

    @property
    def fetches(self) -> bool:
        return kind_of(self.kind).network


class Image(Record):
    name: str
    flavor: str
    path: str
    sha256: str
    reference: str | None = None
    """A registry holds the image under this reference, which names its digest."""
    labels: dict[str, str] = Field(default_factory=dict)


class Allocation(Record):
    """An allocation is what a Slurm job gives one step."""

    nodes: int
    gpus: int
    """This counts the GPUs on each node."""
    numa_binding: str | None
    stop_file: str
    meeting: str
    """The first node directs the others through this folder."""


class Spec(Record):
    """A spec holds all that a process needs to run one step."""

    format: int = FORMAT
    step: Step
    workdir: str
    run: str
    image: Image | None = None
    dev: bool = False
    allocation: Allocation | None = None

    @property
    def image_name(self) -> str | None:
        return self.image.name if self.image else None


def read_spec(record: dict[str, Any]) -> Spec:
    check_format(record, "A step's spec")
    return Spec.model_validate(record)
