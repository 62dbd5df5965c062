"""This table says how each kind of step is planned, placed, run and stored.

A new kind of step is a function in `steps` and a row here. Functions are named by strings, so that the host can read
the table without importing torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from posttrain.recipe.generate import DATA_FILE, GENERATE
from posttrain.recipe.stages import STAGE_KINDS


@dataclass(frozen=True)
class StepKind:
    function: str
    """This function, given as `module:name`, computes the step. It takes a `Context` and returns a `Result`."""
    revision: int = 1
    """Every key holds the revision. Raise it when a fix changes what the step computes."""
    correction: str | None = None
    """`plan` quotes this to say what was wrong before the present revision."""
    preflight: str | None = None
    """This function tries the step's settings before anything is queued. It may raise an error or yield warnings."""
    quick_preflight: bool = False
    """A quick preflight reads no data, and also runs when a local run checks the step."""
    image: Literal["train", "eval", "from settings"] = "train"
    """The step runs in this image, unless it needs the vllm image."""
    gpus: Literal["none", "sharded", "replicated", "from stage"] = "none"
    """A step either divides one model among its GPUs, or puts a whole copy on each."""
    resources: Mapping[str, int | str] = field(default_factory=dict)
    """The step's job asks for these, where the recipe does not say otherwise."""
    forward_passes: float = 0
    """Before a stage trains, the step runs the model this often over its rows. The stage's estimate counts that."""
    curves: tuple[str, ...] = ()
    """The report draws these metrics from the step's `metrics.jsonl`."""
    reports_warnings: bool = True
    """The report lists the step's warnings. It need not if the step has a section that shows them."""
    noun: str | None = None
    """`clean` calls the result this, in place of "a model" or "a result"."""
    network: bool = False
    """A step that needs the network runs on the login node, and its key is the same in smoke and dev runs."""
    disk: Literal["negligible", "download", "dataset", "generated", "model", "training"] = "negligible"
    """`plan` estimates the size of the result by this rule."""
    reads: Literal["no weights", "model input", "named checkpoint", "all models", "everything"] = "named checkpoint"
    """These weights of the inputs are checked against their hashes before the step starts, as are all other files."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Each link in the stage's folder points at this path in the result."""
    protected: bool = False
    """A protected result holds a user's model, so it is never replaced or computed again without a warning."""
    adopts: bool = True
    """The step may take an equal result that is stored under another key."""
    judged_by_inputs: bool = False
    """`reproduce` accepts a result whose files differ, if its inputs are close to the original's."""


StepKinds = Mapping[str, StepKind]


def _links(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_MODEL = _links("model", "manifest.json", "log.txt")
_TRAINED = _MODEL | _links("metrics.jsonl", "rollouts.jsonl", "checkpoints")

# These names are part of every key and of every stored folder's name, so they can never change.
STEP_KINDS: dict[str, StepKind] = {
    "fetch_model": StepKind("posttrain.steps.download:fetch_model", network=True, disk="download", links=_MODEL),
    # It needs no network, but the checks before the queue need its result.
    "template": StepKind("posttrain.steps.template:replace_template", network=True, links=_MODEL),
    "fetch_data": StepKind("posttrain.steps.download:fetch_data", network=True, disk="download"),
    "fetch_task": StepKind("posttrain.steps.eval:fetch_task", revision=2, image="eval", network=True, disk="download"),
    "fetch_images": StepKind("posttrain.steps.sandboxes:fetch_images", network=True, adopts=False),
    "tiny_base": StepKind("posttrain.steps.train:make_tiny_base", curves=("loss",), disk="model", links=_TRAINED),
    "prepare": StepKind(
        "posttrain.steps.prepare:prepare_data",
        revision=3,
        correction="some rows of training data were misread",
        preflight="posttrain.steps.prepare:check_data_sample",
        disk="dataset",
        reads="no weights",
        links={"data": "."},
        adopts=False,
    ),
    "prepare_eval": StepKind(
        "posttrain.steps.eval:prepare_items",
        revision=4,
        correction="some rows of evaluation data were misread",
        preflight="posttrain.steps.check:check_tasks",
        quick_preflight=True,
        image="eval",
        reads="no weights",
    ),
    "prepare_second": StepKind(
        "posttrain.steps.second_look:prepare_second_look",
        preflight="posttrain.steps.check:check_tasks",
        quick_preflight=True,
        image="eval",
        reads="no weights",
    ),
    "apart": StepKind("posttrain.steps.gate:check_leakage"),
    "reference": StepKind(
        "posttrain.steps.train:compute_reference", gpus="sharded", forward_passes=1, judged_by_inputs=True
    ),
    "sample": StepKind(
        "posttrain.steps.sample:sample_pairs",
        revision=2,
        correction="rewards ranked some replies wrongly",
        image="eval",
        gpus="replicated",
        links=_links("pairs.jsonl"),
    ),
    GENERATE: StepKind(
        "posttrain.steps.generate:generate_data",
        image="eval",
        gpus="replicated",
        noun="generated data",
        disk="generated",
        links={"data.jsonl": DATA_FILE} | _links("manifest.json", "log.txt"),
        protected=True,
    ),
    **{
        kind: StepKind(
            "posttrain.steps.train:train_stage",
            revision=stage.revision,
            correction=stage.correction,
            gpus="from stage",
            curves=stage.curves,
            disk="training",
            links=_TRAINED,
            protected=True,
        )
        for kind, stage in STAGE_KINDS.items()
    },
    "replies": StepKind("posttrain.steps.eval:store_replies", image="eval", gpus="replicated"),
    "eval": StepKind(
        "posttrain.steps.eval:evaluate_model",
        revision=4,
        correction="rewards scored some replies wrongly",
        image="eval",
        gpus="replicated",
        links=_links("eval.json"),
    ),
    "gate": StepKind(
        "posttrain.steps.gate:decide_gate",
        revision=2,
        correction="gates missed losses of a few points",
        image="eval",
        gpus="replicated",  # A second look runs models.
        reports_warnings=False,
        reads="no weights",
        links=_links("gate.json", "second_look.json"),
    ),
    "choose": StepKind(
        "posttrain.steps.gate:choose_trial", reads="everything", links=_TRAINED, protected=True, judged_by_inputs=True
    ),
    "merge": StepKind(
        "posttrain.steps.merge:merge_models",
        preflight="posttrain.steps.merge:check_sources",
        disk="model",
        reads="all models",
        links=_MODEL | _links("megatron"),
        protected=True,
        judged_by_inputs=True,
    ),
    "convert": StepKind(
        "posttrain.steps.merge:convert_megatron",
        disk="model",
        reads="everything",
        links=_MODEL,
        protected=True,
        judged_by_inputs=True,
    ),
    "fold": StepKind(
        "posttrain.steps.merge:merge_lora",
        revision=2,
        correction="the adapter was folded into other weights than those that it was trained and scored on",
        disk="model",
    ),
    "export": StepKind(
        "posttrain.steps.export:export_model",
        noun="an export",
        disk="model",
        links=_MODEL,
        protected=True,
        judged_by_inputs=True,
    ),
    "card": StepKind(
        "posttrain.steps.export:write_card",
        reports_warnings=False,
        noun="an export",
        reads="model input",
        links=_links("model"),
        protected=True,
        adopts=False,  # A card quotes its stages' keys.
        judged_by_inputs=True,
    ),
    "doctor": StepKind("posttrain.steps.doctor:check_install", image="from settings", gpus="sharded"),
}


def kind_of(name: str) -> StepKind:
    """Look up a kind. One that another version wrote into a lock or a manifest gets the defaults."""
    return STEP_KINDS.get(name) or StepKind(function="", revision=0)
