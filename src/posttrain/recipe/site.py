"""Define a site, which says where a recipe runs."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from posttrain.recipe.common import Count, Duration, Name, Number, Positive, Settings, Text, Variable, Whole, one_of
from posttrain.recipe.paths import FilePath
from posttrain.redaction.secrets import keys_in, logins_in

IMAGES = ("train", "vllm", "eval")
FLAVORS = ("rocm6", "rocm7", "cpu")
ImageName = Annotated[str, one_of("image", IMAGES)]
FlavorName = Annotated[str, one_of("flavour", FLAVORS)]
# These go into #SBATCH lines and shell patterns, where nothing can be quoted.
Word = Annotated[Text, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+@-]*$")]
VariablePattern = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\*?$")]
BARE_LOGIN = re.compile(r"[^/\s:]+:(?!//)\S+@")


class Partition(Settings):
    time: Duration
    """The longest time that one job may ask for."""
    nodes: Count
    """The most nodes that one job may ask for."""


class JobClass(Settings):
    partition: Word
    """The partition to submit to. It must be listed under `partitions`."""
    time: Duration
    """The time that a job asks for, unless the recipe's `resources` say otherwise."""


class CpuJobClass(JobClass):
    cpus: Count
    """The number of CPUs that each job asks for."""
    memory: Count
    """The memory that each job asks for, in GiB."""


class Node(Settings):
    gpus: Whole
    """The number of GPUs in a node, as Slurm counts them."""
    cpus: Count
    """The number of a node's CPUs that a job can use."""
    memory: Count
    """The memory that a job can use on a node, in GiB."""
    gpu_memory: Positive | None = None
    """The memory of each GPU in GiB. If it is given, `plan` refuses a stage that is predicted not to fit."""
    gpu_tflops: Positive | None = None
    """The peak bf16 TFLOP/s of each GPU, which `plan` uses to estimate time."""
    gpu_billing: Number = 1
    """The number of GPU-hours that are billed for one hour on one GPU."""


class Slurm(Settings):
    node: Node
    """The size of a GPU node. A job on some of its GPUs gets the same share of its CPUs and memory."""
    partitions: dict[Word, Partition]
    """The limits of each partition, by name. `plan` refuses a job that exceeds them."""
    whole: JobClass
    """The jobs that train or evaluate on whole nodes."""
    part: JobClass
    """The jobs that use only some of a node's GPUs."""
    cpu: CpuJobClass
    """The jobs that need no GPU: data preparation, merges and the export."""
    debug: JobClass
    """The jobs of `doctor` and of smoke runs."""
    build: CpuJobClass
    """The jobs that build images."""
    build_setup: list[str] = Field(default_factory=list)
    """These shell lines run before an image build, exactly as they are written."""
    options: list[Annotated[str, Field(pattern=r"^--[a-z-]+(=[\w.,:&|+-]+)?$")]] = Field(default_factory=list)
    """Extra sbatch options for every job, such as `--qos=high`."""
    numa_binding: Literal["node", "socket", "exclusive", "core-complex"] | None = None
    """The NUMA binding that torchrun uses on whole nodes."""
    node_caches: list[Variable] = Field(default_factory=list)
    """Each of these environment variables is set to a folder in the node's own `/tmp`."""
    save_before: Duration = "10m"
    """Training saves and requeues this long before the wall time. It must cover an SFT or DPO update, a validation and
    a save."""
    hang_after: Duration = "45m"
    """A job fails when its step shows no progress for this long."""
    max_requeues: Whole = 3
    """A job fails when more attempts than this in a row save nothing new."""

    @model_validator(mode="after")
    def _known_partitions(self) -> Self:
        for job in (self.whole, self.part, self.cpu, self.debug, self.build):
            if job.partition not in self.partitions:
                raise ValueError(f"the partition '{job.partition}' needs its limits under `partitions`")
        return self


class Sandboxes(Settings):
    core_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The sandboxes run on this share of the cores that the job has on each node."""
    max_open: Count = 128
    """The most episodes that have a sandbox at once on each node. Each needs one of the node's 256 loop devices."""


class Site(Settings):
    name: Name
    """The site's name, which is recorded in a run's lock. By default it is the file's stem."""
    detect: str | None = None
    """A shipped site is the default where this path exists."""
    scheduler: Literal["local", "slurm"] = "local"
    """`local` runs steps on this machine, and `slurm` submits them as jobs."""
    slurm: Slurm | None = None
    """The description of the cluster, which the scheduler `slurm` requires."""
    account: Word | None = None
    """The project that Slurm bills."""
    mail: Word | None = None
    """The address to which Slurm sends mail about a failed job."""
    max_gpu_hours: Positive | None = None
    """The most GPU-hours that one run may use on Slurm."""
    workdir: FilePath = "work"
    """The folder that holds the runs and their results. The default is in the current folder. The path may hold
    `{account}` and `{user}`. Every node must see it, and it must support `flock`."""

    container: Literal["auto", "always", "never"] = "auto"
    """This sets when steps run in an image. `auto` uses the local install if it can train, and otherwise the image."""
    runtime: Literal["apptainer", "singularity"] | None = None
    """The container runtime. By default whichever is installed is used."""
    exec_options: list[Text] = Field(default_factory=list)
    """Extra options for the runtime's `exec` command, such as `--rocm`."""
    image_dir: FilePath = "images"
    """The folder that holds the images. It is written like `workdir`."""
    images: dict[ImageName, FlavorName] = Field(default=dict.fromkeys(IMAGES, "rocm6"))
    """The flavour of each image: `rocm6`, `rocm7` or `cpu`."""
    registry: Text | None = None
    """The registry to push images to and pull them from, written as `HOST/PATH`."""
    binds: list[FilePath] = Field(default_factory=list)
    """Extra folders to bind into the image, with write access. The paths may hold `{account}`."""
    sandboxes: Sandboxes = Field(default_factory=Sandboxes)
    """The share of each node that agents' sandboxes may use."""

    env: dict[Variable, Text] = Field(default_factory=dict)
    """Environment variables for every step. They go into job scripts, so one that looks like a secret is refused."""
    pass_env: list[VariablePattern] = Field(default=["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])
    """These environment variables are passed from the host into the image. A name may end in `*`."""
    unset: list[Variable] = Field(default_factory=list)
    """These environment variables are removed before any step runs."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if "train" not in self.images:
            raise ValueError("images needs a flavour for `train`")
        if self.scheduler == "slurm" and self.slurm is None:
            raise ValueError("`scheduler: slurm` needs a `slurm` section. The shipped site `example` shows one")
        if clash := sorted(self.env.keys() & set(self.unset)):
            raise ValueError(f"{clash[0]} is under both env and unset. Remove one")
        return self

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        if "@" in (self.registry or ""):
            raise ValueError("registry would write a secret down. Use singularity's or apptainer's `registry login`")
        options = re.findall(r"(\w+)=(?=([^\s,]*))", " ".join(self.exec_options))
        for name, value in [*self.env.items(), *options]:
            if keys_in(name, value) or logins_in(name, value) or BARE_LOGIN.match(value):
                raise ValueError(
                    f"a site is written into job scripts, and {name} looks like a secret. Export it in your shell: "
                    "the Hub's token and judges' keys are passed on, as is what `pass_env` names"
                )
        return self

    @property
    def cluster(self) -> Slurm | None:
        return self.slurm if self.scheduler == "slurm" else None
