"""Predict a stage's peak memory on one device, and what it takes of the node's memory.

The figures are counted from the tensors that are alive in each phase of an update. `benchmarks/memory.py` checks them
on a CPU, and `benchmarks/cluster.py` on fake tensors at a GPU's types. They have not been measured on a GPU.
"""

from dataclasses import dataclass, replace

from posttrain.recipe.merge import is_external
from posttrain.recipe.stages import Stage
from posttrain.recipe.stages.base import Rollouts
from posttrain.sizing import megatron
from posttrain.sizing.activations import Activations
from posttrain.sizing.dims import ModelDims
from posttrain.sizing.layout import Layout

GIB = 2**30
# The key is whether the device is a GPU. These are the head's tokens per chunk, and the fixed and relative overheads.
HEAD_CHUNK = {False: 256, True: 4096}
OVERHEAD = {False: 0.6 * GIB, True: 3 * GIB}
SLACK = {False: 1.0, True: 1.1}
# RCCL holds this much outside torch for each group of ranks. The overhead includes the first.
COMMUNICATOR = 0.65 * GIB
# No token is dropped, so a rank with popular experts may get this many times its share of the tokens.
EXPERT_IMBALANCE = 1.5
DIVERGENCE_TOKENS = 128  # The divergence from a teacher is computed in fp32, for this many tokens at a time.
CPU_BUDGET = 2048  # A CPU is fastest while a layer's tensors stay in its cache.
PREFILL_TOKENS = 8192  # A sampler computes prompts together up to this many tokens, and a longer one whole.


@dataclass(frozen=True)
class Devices:
    count: int
    gpu: bool
    memory: float | None = None  # The bytes on each device.
    compiled: bool = False
    nodes: int = 1
    reserved: float = 0  # The bytes on each device that a sampler holds.
    frozen: tuple[ModelDims, ...] = ()  # The frozen models, apart from copies of the trained model's parent.

    @property
    def per_node(self) -> int:
        return self.count // self.nodes

    @property
    def width(self) -> int:
        """Return the bytes of a number in activations and in gathered weights."""
        return 2 if self.gpu else 4


def frozen_dims(dims: ModelDims, stage: Stage, devices: Devices) -> list[ModelDims]:
    """Return the dimensions of all of a stage's frozen models. The recipe's own have the trained model's."""
    return [*(dims for model in stage.frozen_models.values() if not is_external(model or "")), *devices.frozen]


def generation_tokens(budget: int) -> int:
    """Return the token budget for generation, which is larger because it keeps no activations."""
    return 16 * min(budget, 4096)


def longest_row(dims: ModelDims, stage: Stage, budget: int) -> int:
    return max(budget, int(stage.max_row_factor * stage.length_limit(dims.context)))


def rank_tokens(dims: ModelDims, stage: Stage, layout: Layout) -> int:
    """Return the most tokens that a rank holds in one pass."""
    return max(layout.budget, -(-longest_row(dims, stage, layout.budget) // layout.context))


def shard_size(stage: Stage, devices: Devices, layout: Layout) -> int:
    """Return the number of ranks that share one copy of the weights."""
    return 1 if stage.quantize else layout.shard or devices.count


def trained_parameters(dims: ModelDims, stage: Stage) -> int:
    return dims.adapters(stage.lora.rank) if stage.lora else dims.parameters


def quantized_bytes(dims: ModelDims, gpu: bool = True) -> float:
    """Count the weights' bytes. NF4 takes 4.127 bits with its scales. The embedding and head stay as they are."""
    return 4.127 / 8 * dims.body + (2 if gpu else 4) * (dims.parameters - dims.body)


def cache_bytes(dims: ModelDims, tokens: int, sequences: int, width: int) -> float:
    """Count the keys and values, at `width` bytes a number, and each sequence's recurrent state."""
    state = 4 * dims.linear_layers * dims.value_heads * dims.key_size * dims.value_size
    return tokens * dims.full_layers * 2 * dims.kv_heads * dims.head_size * width + sequences * state


def offloaded_bytes(dims: ModelDims, stage: Stage, layout: Layout) -> int:
    """Return the size of the activations that each rank keeps in the node's memory."""
    recomputed = dims.layers - layout.kept_layers
    return 2 * dims.hidden * recomputed * rank_tokens(dims, stage, layout) if layout.offload else 0


def staged_bytes(dims: ModelDims, stage: Stage, devices: Devices) -> float:
    """Return the weights and moments that each rank keeps in the node's memory while a checkpoint is written."""
    return 12 * trained_parameters(dims, stage) / devices.count


def peak_bytes(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, tokens: int | None = None) -> float:
    """Predict the peak with its margins, for the runtime, RCCL, a sampler, fragmentation and uneven experts."""
    tokens = tokens or rank_tokens(dims, stage, layout)
    passing = _training_bytes(dims, stage, devices, layout, tokens, EXPERT_IMBALANCE if layout.expert > 1 else 1)
    if (rollouts := stage.rollouts) and not (stage.on_verl or rollouts.uses_vllm):
        passing = max(passing, sampling_bytes(dims, stage, rollouts, devices, layout, stage.length_limit(dims.context)))
    return fixed_bytes(dims, stage, devices, layout) + SLACK[devices.gpu] * passing


def tensor_bytes(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, tokens: int | None = None) -> float:
    """Count the tensors at an update's peak, before any margin. By default the rank holds the most `tokens` it can."""
    passing = _training_bytes(dims, stage, devices, layout, tokens or rank_tokens(dims, stage, layout))
    return _held_bytes(dims, stage, devices, layout) + passing


def fixed_bytes(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout) -> float:
    """Count what a device holds between updates, with the overheads."""
    shard = shard_size(stage, devices, layout)
    groups = len({layout.context, layout.expert, shard} - {1, devices.count})
    groups += (1 < shard < devices.count) + (1 < layout.expert < shard)
    overhead = OVERHEAD[devices.gpu] + COMMUNICATOR * groups * devices.gpu
    return devices.reserved + overhead + _held_bytes(dims, stage, devices, layout)


def _held_bytes(dims: ModelDims, stage: Stage, devices: Devices, layout: Layout) -> float:
    """Count a rank's part of the fp32 weights, gradients and Adam's moments, and of the frozen models."""
    frozen, trained = frozen_dims(dims, stage, devices), trained_parameters(dims, stage)
    if sizes := stage.megatron:
        # Its loss also holds all the logits of a sequence.
        logits = 10 * stage.length_limit(dims.context) * dims.vocabulary / sizes.tensor_model_parallel_size
        return megatron.weight_bytes(sizes, dims, devices.count) + logits
    if stage.quantize:
        models = sum(quantized_bytes(each, devices.gpu) for each in (dims, *frozen))
        # Adapter gradients are sent as one more copy, and one matrix at a time is unpacked.
        return models + 20 * trained + 4 * dims.hidden * dims.mlp
    held = 16 * trained + (4 * dims.parameters if stage.lora else 0)
    return (held + devices.width * sum(each.parameters for each in frozen)) / shard_size(stage, devices, layout)


def _training_bytes(
    dims: ModelDims, stage: Stage, devices: Devices, layout: Layout, tokens: int, imbalance: float = 1
) -> float:
    """Count what a pass adds at its peak: in the head, or going back through the last layers or the embedding."""
    on_device = layout if devices.gpu else replace(layout, offload=False)
    each = Activations.of(dims, stage, on_device, devices.gpu, devices.compiled, imbalance)
    weights = _PassWeights.of(dims, stage, devices, layout)
    logits = HEAD_CHUNK[devices.gpu] * dims.vocabulary * devices.width
    # The final norm's input and output, the scored tokens' and their scaled copy, and their gradient in fp32.
    states = 4 * each.hidden + 4 * dims.hidden
    teachers = frozen_dims(dims, stage, devices) if stage.teachers else []
    if teachers:
        # A teacher adds its logits, its last hidden states, a copy of its head, and the divergence's fp32 terms.
        widest = devices.width * max(teacher.hidden for teacher in teachers)
        copied = widest * dims.vocabulary * (devices.count > 1)
        logits, states = 2 * logits + copied + 5 * 4 * DIVERGENCE_TOKENS * dims.vocabulary, states + widest
    taught = (
        Activations.of(teacher, stage, on_device, devices.gpu, devices.compiled, imbalance) for teacher in teachers
    )
    return max(
        # A teacher's pass saves nothing, so it holds about what one layer would save.
        *(tokens * max(own.linear.saved, own.full.saved) + weights.in_layer for own in taught),
        tokens * (each.saved(dims.layers) + states) + logits + weights.in_head,
        tokens * each.in_layer(back=0) + weights.in_last_layer,
        tokens * each.in_layer(back=1) + weights.in_layer,
        tokens * each.hidden + weights.in_embedding,
    )


@dataclass(frozen=True)
class _PassWeights:
    """These are the bytes of gathered or cast weights and of their whole gradients, in each phase of a pass."""

    in_head: float = 0
    in_last_layer: float = 0
    in_layer: float = 0
    in_embedding: float = 0

    @classmethod
    def of(cls, dims: ModelDims, stage: Stage, devices: Devices, layout: Layout) -> "_PassWeights":
        if stage.quantize or stage.megatron:  # Their weights are held as they are used.
            return cls(in_embedding=2 * devices.width * dims.embedding)
        # The models run in turn, so only one has gathered parts at a time.
        models, width, learns = (dims, *frozen_dims(dims, stage, devices)), devices.width, not stage.lora
        matrix = max(each.embedding for each in models)
        layer = max((each.body - each.routed + each.routed / layout.expert) / each.layers for each in models)
        if shard_size(stage, devices, layout) == 1:
            cast = width * devices.gpu
            waiting = 4 * matrix * learns * dims.tied  # The head's gradient waits for the embedding's.
            kept = cast * layer * layout.kept_layers
            in_layer = kept + waiting + layer * (cast + 4 * learns)
            return cls(kept + matrix * (cast + 4 * learns), in_layer, in_layer, waiting + 2 * 4 * matrix)
        # FSDP keeps the buffer of a gather or a reduction until the next, and a tied matrix throughout the pass.
        tied = dims.tied * matrix * width * (1 + learns)
        in_layer = tied + layer * (2 * width + width * learns)
        return cls(
            in_head=matrix * (width * (1 if dims.tied else 2) + 4 * learns),
            in_last_layer=in_layer + (0 if dims.tied else 4 * matrix * learns),
            in_layer=in_layer + 4 * layer * learns,
            in_embedding=tied + matrix * (width + 4) + 4 * layer * learns,
        )


def sampling_bytes(
    dims: ModelDims, stage: Stage, rollouts: Rollouts, devices: Devices, layout: Layout, tokens: int
) -> float:
    """Count what sampling with transformers adds to `fixed_bytes`, with this many tokens in the cache."""
    width, limit, shard = devices.width, stage.length_limit(dims.context), shard_size(stage, devices, layout)
    if devices.count > 1 and not stage.quantize:
        weights: float = width * dims.parameters  # Each rank samples with a whole copy.
    else:
        weights = width * (dims.embedding if stage.lora else dims.parameters) * devices.gpu
    weights -= 4 * trained_parameters(dims, stage) / shard / SLACK[devices.gpu]  # There are no gradients meanwhile.
    if rollouts.by_group:
        prompt, replies = limit - rollouts.max_new_tokens, rollouts.group_size
        cache = cache_bytes(dims, prompt + replies * rollouts.max_new_tokens, replies, width)
        return weights + 1.2 * cache + prompt * 3 * width * dims.mlp
    sequences = min(rank_sequences(stage, rollouts, devices.count), max(1, tokens // (rollouts.max_new_tokens + 1)))
    cache = 1.25 * cache_bytes(dims, tokens, sequences, width) + 24 * sequences * dims.vocabulary
    return weights + cache + max(limit, PREFILL_TOKENS) * 3 * width * dims.mlp


def rank_sequences(stage: Stage, rollouts: Rollouts, ranks: int) -> int:
    """Return the most replies that a rank samples at a time. It takes whole groups."""
    return -(-stage.batch_size // ranks) * rollouts.group_size * rollouts.segments
