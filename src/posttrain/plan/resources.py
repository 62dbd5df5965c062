"""Describe the resources that each step asks for, and the devices and the model that it will have."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posttrain.distributed.visible import DRIVERS
from posttrain.recipe.common import seconds
from posttrain.recipe.merge import is_external
from posttrain.recipe.schema import Recipe, TinyBase
from posttrain.recipe.site import JobClass, Site, Slurm
from posttrain.recipe.stages import STAGE_KINDS, Stage, read_stage
from posttrain.recipe.stages.base import FROZEN
from posttrain.recipe.stages.options import Resources
from posttrain.sizing.dims import ModelDims, context_length, read_config
from posttrain.sizing.memory import GIB, Devices
from posttrain.store.kinds import kind_of
from posttrain.store.results import Store
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError


@dataclass(frozen=True)
class Placement:
    job_class: JobClass
    nodes: int
    gpus: int
    time: str


def place_step(step: Step, slurm: Slurm) -> Placement:
    if step.adopt_only:
        return Placement(slurm.cpu, 1, 0, slurm.cpu.time)
    use, defaults = kind_of(step.kind).gpus, dict(kind_of(step.kind).resources)
    if use == "none":
        own = slurm.cpu.model_copy(update=defaults | step.settings.get("resources", {}))
        return Placement(own, 1, 0, own.time)
    replicated, judges, most = use == "replicated", step.needs.judge_devices, slurm.node.gpus
    written = defaults | (step.settings if replicated else step.settings.get("stage", {})).get("resources", {})
    asked = Resources(**{key: value for key, value in written.items() if key != "tensor_parallel"})
    devices = asked.devices and asked.devices + judges * replicated
    if most and (devices or 0) > most:
        owner = "eval" if replicated else f"stages.{step.stage}"
        raise InputError(f"{owner}.resources.devices is {asked.devices}, and a node has {most} GPUs.")
    spread = use != "from stage" or step.needs.verl or read_stage(step.settings["stage"]).sharded
    if most and judges >= most:
        raise InputError(f"{step.name}: its judges take {judges} GPUs, and a node has {most}.")
    nodes, gpus = asked.nodes or 1, min(most, max(devices or most, 1 + judges) if spread else 1 + judges)
    job_class = slurm.whole if gpus == most and spread else slurm.part
    return Placement(job_class, nodes, gpus, asked.time or job_class.time)


def check_limits(name: str, placement: Placement, slurm: Slurm) -> None:
    partition = placement.job_class.partition
    limits = slurm.partitions[partition]
    if placement.nodes > limits.nodes:
        raise InputError(f"{name} asks for {placement.nodes} nodes, and {partition} allows {limits.nodes}.")
    if seconds(placement.time) > seconds(limits.time):
        raise InputError(
            f"{name} asks for {placement.time}, and {partition} allows {limits.time}. "
            "Ask for less: training that needs longer saves and queues again by itself."
        )


def _qwen(layers: int, hidden: int, mlp: int, heads: int, value_heads: int, tied: bool) -> ModelDims:
    attention = {"full_layers": layers // 4, "heads": heads, "kv_heads": heads // 4, "head_size": 256}
    linear = {"linear_layers": layers - layers // 4, "key_heads": 16, "value_heads": value_heads}
    sizes: dict[str, Any] = attention | linear | {"key_size": 128, "value_size": 128, "mlp": mlp, "stored_mlp": mlp}
    return ModelDims(262_144, 248_320, hidden, tied, **sizes)


def _mixture(layers: int, experts: int, active: int, vocabulary: int) -> ModelDims:
    """Describe a mixture of experts, whose layers also have one shared expert of the same width."""
    mlp: dict[str, Any] = {"mlp": 512 * (active + 1), "stored_mlp": 512 * (experts + 1), "expert_width": 512}
    dense = _qwen(layers, 2048, 0, 16, 32, tied=False)
    return replace(dense, vocabulary=vocabulary, experts=experts, chosen_experts=active, kv_heads=2, **mlp)


KNOWN_DIMS = {
    "Qwen/Qwen3.5-0.8B-Base": _qwen(24, 1024, 3584, 8, 16, tied=True),
    "Qwen/Qwen3.5-2B-Base": _qwen(24, 2048, 6144, 8, 16, tied=True),
    "Qwen/Qwen3.5-9B-Base": _qwen(32, 4096, 12288, 16, 32, tied=False),
    "Qwen/Qwen3.5-35B-A3B-Base": _mixture(40, 256, 8, 248_320),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": _mixture(48, 512, 10, 151_936),
    "meta-llama/Llama-3.3-70B-Instruct": ModelDims(131_072, 128_256, 8192, False, 80, 64, 8, 128, 28_672, 28_672),
    "HuggingFaceTB/SmolLM2-135M": ModelDims(8192, 49152, 576, True, 30, 9, 3, 64, 1536, 1536),
}


def dims_of(model: str | TinyBase, fetched: Path | None = None) -> ModelDims | None:
    """Return a model's dimensions from its config, or from the known models if it is not fetched yet."""
    if fetched and (fetched / "config.json").is_file():
        return ModelDims.of(read_config(fetched))
    if isinstance(model, TinyBase):
        return None
    if model.startswith("/"):
        return ModelDims.of(read_config(Path(model)))
    name = model.partition("@")[0]
    return KNOWN_DIMS.get(name) or KNOWN_DIMS.get(f"{name}-Base")  # Qwen3.5's chat models match their bases.


def frozen_model_dims(step: Step, store: Store) -> dict[str, ModelDims | None]:
    """Return the sizes of the frozen models that are fetched for a step, by name, with None for an unknown one."""
    models = read_stage(step.settings["stage"]).frozen_models if step.kind in STAGE_KINDS else {}
    folders = {
        name: store.folder(step.inputs[FROZEN + name]) / "model"
        for name, model in models.items()
        if model and is_external(model)
    }
    return {name: dims_of(str(models[name]), folder) for name, folder in folders.items()}


def generating_dims(step: Step, base: ModelDims | None, store: Store) -> ModelDims | None:
    """Return the sizes of the model that a generate step samples from, if they are known."""
    model = step.settings["stage"].get("model")
    return dims_of(model, store.folder(step.inputs["model"]) / "model") if model else base


def base_context_length(recipe: Recipe, fetched: Path | None = None) -> int | None:
    if fetched and (fetched / "config.json").is_file():
        return context_length(fetched)
    if isinstance(recipe.model, TinyBase):
        return TinyBase.context
    if recipe.model.startswith("/"):
        return context_length(Path(recipe.model))
    return shape.context if (shape := dims_of(recipe.model)) else None


def stage_of(step: Step) -> Stage:
    return read_stage(step.settings["stage"])


def devices_for(step: Step, site: Site) -> Devices:
    """Describe the devices of a training step, with the frozen models that they hold."""
    frozen = frozen_model_dims(step, Store(Path(site.workdir))).values()
    return replace(_devices(step, site), frozen=tuple(filter(None, frozen)))


def _devices(step: Step, site: Site) -> Devices:
    """Count a step's devices. The host has no torch, so it cannot count or measure local GPUs."""
    if (slurm := site.cluster) is None:
        gpu = any(path.exists() for path in DRIVERS)
        stage = stage_of(step)
        least = stage.cpu_processes + gpu * stage.judge_devices if stage.rollouts else 1
        if gpu:  # The machine is taken to have the GPUs that the stage's degrees need.
            least += math.lcm(stage.resources.context_parallel or 1, stage.resources.expert_parallel or 1) - 1
        return Devices(stage.resources.devices or least, gpu, compiled=gpu)
    placement, size = place_step(step, slurm), slurm.node.gpu_memory
    gpu, count = bool(placement.gpus), placement.gpus or _devices(step, Site(name="cpu")).count
    return Devices(placement.nodes * count, gpu, size * GIB if size and gpu else None, gpu, placement.nodes)
