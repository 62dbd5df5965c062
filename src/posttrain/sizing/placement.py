"""Divide the devices of a stage with rollouts between learners, samplers and judges."""

from dataclasses import dataclass, replace

from posttrain.recipe.stages import Stage
from posttrain.sizing.choice import choose_layout, safe_bytes
from posttrain.sizing.degrees import devices_fault
from posttrain.sizing.dims import ModelDims
from posttrain.sizing.layout import Layout
from posttrain.sizing.megatron import parallel_fault
from posttrain.sizing.memory import (
    CPU_BUDGET,
    GIB,
    SLACK,
    Devices,
    cache_bytes,
    fixed_bytes,
    generation_tokens,
    rank_sequences,
    sampling_bytes,
)
from posttrain.utils.errors import InputError

# A sampler holds this much besides weights and cache. Beside a learner, its cache stays within these limits.
SAMPLER_OVERHEAD, MIN_CACHE, MAX_CACHE = 5 * GIB, 2 * GIB, 12 * GIB
DEDICATED_SHARE = 0.85  # vLLM's share of a device that only samples.
MAX_SEQUENCES = 256


@dataclass(frozen=True)
class DevicePlacement:
    learners: Devices
    samplers: int  # The devices on each node that only sample. With none, each learner shares its own.
    share: float | None = None  # vLLM's share of a device's memory.
    sequences: int = MAX_SEQUENCES  # The sequences that one sampler decodes at a time.
    sampler_bytes: float = 0
    tokens: int = generation_tokens(CPU_BUDGET)  # The tokens that transformers may cache while it decodes them.


def place_devices(dims: ModelDims | None, stage: Stage, devices: Devices) -> DevicePlacement:
    """Divide all of the job's devices. Raise InputError if the stage's settings do not fit them."""
    rollouts = stage.rollouts
    assert rollouts is not None
    per_node = devices.per_node
    free, asked = per_node - stage.judge_devices * devices.gpu, stage.resources.rollout_devices
    if not stage.on_verl:
        return _with_cache(dims, stage, _placement(dims, stage, devices, max(1, free), 0))
    width = rollouts.verl.tensor_model_parallel_size or 1
    if asked is None:
        asked = free // 2 // width * width if rollouts.asynchronous else 0
        if _risk(dims, stage, _placement(dims, stage, devices, max(1, free), 0)):
            splits = (n for n in range(free - width, 0, -1) if n % width == 0 and n <= max(width, free // 2))
            options = {n: _placement(dims, stage, devices, max(1, free - n), n) for n in (asked, *splits)}
            asked = min(options, key=lambda n: _risk(dims, stage, options[n]))
    if free - asked < 1:
        raise InputError(f"Of {per_node} devices on a node, rollouts and judges leave none to learn.")
    if (asked or free) % width:
        raise InputError(f"verl.tensor_model_parallel_size ({width}) does not divide the {asked or free} that sample.")
    # Ray may put two nodes' learners on one, and what is left there must still hold whole samplers.
    if asked and devices.nodes > 1 and free % width:
        raise InputError(f"On several nodes, verl.tensor_model_parallel_size ({width}) must divide the learners too.")
    if stage.megatron and (fault := parallel_fault(stage.megatron, dims, (free - asked) * devices.nodes)):
        raise InputError(fault)
    return _placement(dims, stage, devices, free - asked, asked)


def _with_cache(dims: ModelDims | None, stage: Stage, placement: DevicePlacement) -> DevicePlacement:
    """Give transformers the largest cache that fits, since decoding a few rows takes as long as decoding many."""
    rollouts, learners = stage.rollouts, placement.learners
    assert rollouts is not None
    if rollouts.uses_vllm or not (dims and learners.memory):
        return replace(placement, tokens=generation_tokens(stage.micro_batch_tokens or CPU_BUDGET))
    layout, limit = choose_layout(dims, stage, learners)[0], stage.length_limit(dims.context)
    room = (safe_bytes(learners) - fixed_bytes(dims, stage, learners, layout)) / SLACK[True]
    most = min(MAX_SEQUENCES, rank_sequences(stage, rollouts, learners.count))
    sizes = range(limit * most, 0, -limit)
    tokens = next((n for n in sizes if sampling_bytes(dims, stage, rollouts, learners, layout, n) <= room), limit)
    sequences = min(most, max(1, tokens // (rollouts.max_new_tokens + 1)))
    needed = SLACK[True] * sampling_bytes(dims, stage, rollouts, learners, layout, tokens)
    needed += fixed_bytes(dims, stage, learners, layout)
    return replace(placement, sequences=sequences, sampler_bytes=needed, tokens=tokens)


def _risk(dims: ModelDims | None, stage: Stage, placement: DevicePlacement) -> int:
    """Return 0 if the stage fits safely, 1 if barely, 2 if only by offloading, and 3 if it cannot run."""
    learners = placement.learners
    if devices_fault(stage, learners.count):
        return 3
    if not (dims and learners.memory):
        return 0
    layout, own = choose_layout(dims, stage, learners)
    if max(own, _sampler_peak(placement)) > learners.memory:
        return 3
    return 2 if layout.offload and not stage.offload_activations else int(own > safe_bytes(learners))


def _sampler_peak(placement: DevicePlacement) -> float:
    return placement.sampler_bytes / (DEDICATED_SHARE if placement.samplers else 1)


def _placement(dims: ModelDims | None, stage: Stage, devices: Devices, learners: int, samplers: int) -> DevicePlacement:
    own, rollouts = replace(devices, count=learners * devices.nodes), stage.rollouts
    assert rollouts is not None
    share = rollouts.verl.gpu_memory_utilization
    if not (dims and devices.gpu and (stage.on_verl or rollouts.uses_vllm)):
        return DevicePlacement(own, samplers, share)
    width = rollouts.verl.tensor_model_parallel_size or 1
    replicas = max(1, (samplers or learners) * devices.nodes // width)
    dealt = -(-stage.batch_size * rollouts.group_size * rollouts.segments // replicas)
    sequences = min(MAX_SEQUENCES, dealt if stage.on_verl else rank_sequences(stage, rollouts, replicas))
    each = cache_bytes(dims, stage.length_limit(dims.context), 1, width=2) / width
    cache = max(min(sequences * each, MAX_CACHE), each, MIN_CACHE)
    needed = 2 * dims.parameters / width + SAMPLER_OVERHEAD + cache
    if devices.memory:
        share = share or (DEDICATED_SHARE if samplers else round(needed / devices.memory, 3))
        own = replace(own, reserved=0 if samplers else share * devices.memory)
    return DevicePlacement(own, samplers, share, sequences, needed)


def learners_of(dims: ModelDims | None, stage: Stage, devices: Devices) -> Devices:
    """Return those of any stage's devices that train."""
    return place_devices(dims, stage, devices).learners if stage.rollouts else devices


def predict_memory(dims: ModelDims, stage: Stage, devices: Devices) -> tuple[Layout, float]:
    """Return any stage's layout, and the peak memory of its fullest device."""
    placement = place_devices(dims, stage, devices) if stage.rollouts else DevicePlacement(devices, 0)
    layout, peak = choose_layout(dims, stage, placement.learners)
    return layout, max(peak, _sampler_peak(placement))
