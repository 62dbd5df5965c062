"""Check that each step fits its devices. Where a stage does not, the message suggests settings that would."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from posttrain.plan.resources import devices_for, generating_dims, stage_of
from posttrain.recipe.generate import GENERATE
from posttrain.recipe.site import Node, Site
from posttrain.recipe.stages import STAGE_KINDS, Stage
from posttrain.recipe.stages.options import Lora
from posttrain.sizing import memory
from posttrain.sizing.degrees import devices_fault
from posttrain.sizing.dims import ModelDims
from posttrain.sizing.memory import GIB, Devices
from posttrain.sizing.placement import learners_of, predict_memory
from posttrain.store.results import Store
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError

MAX_NODES = 64
# Tensors may take this share of a node's memory, and weights that share of a GPU that samples with them.
HOST_SHARE, WEIGHTS_SHARE = 0.85, 0.65


def check_fit(steps: Iterable[Step], dims: ModelDims | None, site: Site) -> None:
    for step in steps:
        if dims and site.cluster and step.kind == "eval" and step.linked:
            _check_evaluation(step, dims, site.cluster.node)
        if site.cluster and step.kind == GENERATE and (own := generating_dims(step, dims, Store(Path(site.workdir)))):
            _check_evaluation(step, own, site.cluster.node)
        if step.kind not in STAGE_KINDS:
            continue
        stage, devices = stage_of(step), devices_for(step, site)
        try:
            _check_devices(stage, dims, devices, site)
            fault = dims and site.cluster and _memory_fault(stage, dims, devices, site.cluster.node)
        except InputError as error:
            raise InputError(f"stages.{step.stage}: {error}") from None
        if fault:
            raise InputError(f"stages.{step.stage} {fault}")


def _check_devices(stage: Stage, dims: ModelDims | None, devices: Devices, site: Site) -> None:
    """Check the devices if their number is known. Without a scheduler, only the job can count GPUs."""
    known = site.cluster or stage.resources.devices or not devices.gpu
    if known and (fault := devices_fault(stage, learners_of(dims, stage, devices).count)):
        raise InputError(fault)


def _memory_fault(stage: Stage, dims: ModelDims, devices: Devices, node: Node) -> str | None:
    layout, peak = predict_memory(dims, stage, devices)
    if not devices.memory:
        return None
    if peak > devices.memory:
        return (
            f"needs about {peak / GIB:.0f} GiB on each of its {devices.count} GPUs, which have "
            f"{devices.memory / GIB:g}. {_advice(dims, stage, devices)}"
        )
    learners, room = learners_of(dims, stage, devices), HOST_SHARE * node.memory * GIB * devices.per_node / node.gpus
    staged = learners.per_node * memory.staged_bytes(dims, stage, learners)
    moved = learners.per_node * memory.offloaded_bytes(dims, stage, layout)
    if staged + moved > room:
        offloads = f" and {moved / GIB:.0f} for offloaded activations" if moved else ""
        return (
            f"needs {staged / GIB:.0f} GiB of each node's memory to write a checkpoint{offloads}, and there is room "
            f"for {room / GIB:.0f}. Raise resources.nodes{', or lower max_length' if moved else ''}."
        )
    return None


def _advice(dims: ModelDims, stage: Stage, devices: Devices) -> str:
    assert devices.memory is not None
    copies = stage.rollouts and not (stage.on_verl or stage.quantize)
    if copies and 2 * dims.parameters > WEIGHTS_SHARE * devices.memory:
        return (
            "Without veRL, each GPU samples with a whole copy of the model. "
            "Use `backend: verl`, with verl.tensor_model_parallel_size."
        )
    ways = "; ".join(f"`{way}`" for way in _ways_to_fit(dims, stage, devices))
    return f"It would fit with any of: {ways}." if ways else "Choose a smaller model."


def _check_evaluation(step: Step, dims: ModelDims, node: Node) -> None:
    width = step.settings["resources"].get("tensor_parallel", 1)
    held = memory.quantized_bytes(dims) if "quantize" in step.settings else 2 * dims.parameters
    if node.gpus % width:
        raise InputError(f"eval.resources.tensor_parallel ({width}) does not divide a node's {node.gpus} GPUs.")
    if node.gpu_memory and held / width > WEIGHTS_SHARE * node.gpu_memory * GIB:
        raise InputError(
            f"{step.name} would hold {held / width / GIB:.0f} GiB of weights on each GPU, which has "
            f"{node.gpu_memory:g} and needs room for a cache. With `eval.engine: vllm`, "
            "raise eval.resources.tensor_parallel."
        )


def _ways_to_fit(dims: ModelDims, stage: Stage, devices: Devices) -> Iterator[str]:
    """Yield the mildest form of each change that suffices alone. If none does, yield all with a shorter length."""
    assert devices.memory is not None
    room, nodes = devices.memory, stage.resources.nodes or 1

    def fits(changes: dict[str, Any], more: int = 1) -> bool:
        spread = replace(devices, count=devices.count * more, nodes=devices.nodes * more)
        try:
            return predict_memory(dims, stage.model_copy(update=changes), spread)[1] <= room
        except InputError:
            return False

    switches: dict[str, dict[str, Any]] = {
        "micro_batch_tokens: null": {"micro_batch_tokens": None},
        "gradient_checkpointing: true": {"gradient_checkpointing": True},
        "offload_activations: true": {"gradient_checkpointing": True, "offload_activations": True},
        "pack: true": {"pack": True},
        "resources: {context_parallel: null, expert_parallel: null}": {
            "resources": stage.resources.model_copy(update={"context_parallel": None, "expert_parallel": None})
        },
        "lora: true": {"lora": stage.lora or Lora()},
    }
    switches = {way: changes for way, changes in switches.items() if stage.model_copy(update=changes) != stage}
    longest = stage.length_limit(dims.context)
    lengths = [limit for shift in range(1, 12) if (limit := longest >> shift) > stage.reserved_tokens]
    factors = [2**power for power in range(1, 7) if nodes << power <= MAX_NODES]
    found = [way for way, changes in switches.items() if fits(changes)]
    found = [way for way in found if stage.gradient_checkpointing or "offload" not in way]
    found += [f"resources: {{nodes: {nodes * more}}}" for more in factors if fits({}, more)][:1]
    found += [f"max_length: {limit}" for limit in lengths if fits({"max_length": limit})][:1]
    yield from found
    together = {key: value for changes in switches.values() for key, value in changes.items()}
    limits = [limit for limit in [longest, *lengths] if fits(together | {"max_length": limit})]
    if limits and not found:
        yield ", ".join([*switches, f"max_length: {limits[0]}"])
