"""This module applies a layout to a model. It calls FSDP2 directly, since accelerate would use DDP on a CPU.

The units are each layer, the embedding and the head. They gather matrices in the compute type, and reduce in fp32.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from posttrain.distributed.mesh import device, mesh, neighbours
from posttrain.model.expert_parallel import shard_experts
from posttrain.model.gradients import connect_copies
from posttrain.model.load import Model, materialize
from posttrain.model.pointwise import install_pointwise
from posttrain.model.precision import compute_dtype
from posttrain.model.quantized import is_quantized
from posttrain.model.recompute import plan_recomputation
from posttrain.sizing.layout import Layout


def shard(model: Model, layout: Layout) -> None:
    """Prepare a model to run in this layout. One that is quantised, or alone in its shard group, stays whole."""
    # Qwen3.5's list also names the vision block, which the text model does not have.
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or [])]
    if compute_dtype() != torch.float32:
        install_pointwise(model)
    plan_recomputation(layers, layout)
    spread = 1 if is_quantized(model) else layout.shard or mesh().size
    if spread > 1:
        _shard_units(model, layers, replace(layout, shard=spread))
    connect_copies(spread)
    materialize(model)


def _shard_units(model: Model, layers: list[nn.Module], layout: Layout) -> None:
    assert layout.shard
    decoder, embedding, head = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    group = DeviceMesh.from_group(neighbours(layout.shard), device().type)
    # The inputs of a layer have their types already.
    policy = MixedPrecisionPolicy(compute_dtype(), torch.float32, cast_forward_inputs=False)

    def make_unit(module: nn.Module, ignored: set[nn.Parameter], policy: MixedPrecisionPolicy = policy) -> None:
        ignored = ignored | {each for each in module.parameters() if isinstance(each, DTensor)}
        fully_shard(module, mesh=group, mp_policy=policy, reshard_after_forward=True, ignored_params=ignored)

    if layout.expert > 1:
        shard_experts(model, layout, policy)
    exact = [parameter for layer in layers for parameter in _never_rounded(layer)]
    tied = set(embedding.parameters()) & set(head.parameters())
    for module in layers if tied else [embedding, *layers, head]:
        make_unit(module, set(exact))
    # A unit has one type, so these join the final norm in a unit of the decoder's. FSDP looks for no parameter inside
    # another unit, but follows one that it has found to all the modules that share it.
    decoder.exact_parameters = nn.ParameterList(exact)
    make_unit(decoder, tied, replace(policy, param_dtype=None))
    del decoder.exact_parameters
    make_unit(model, set())  # This holds a tied matrix, from the start of a pass to its end.

    # Our forward pass calls the decoder and the head's weights itself, so FSDP must be told where they are used.
    model.call_sharded = partial(_call_model, model)
    register_fsdp_forward_method(model, "call_sharded")
    if not tied:
        head.call_sharded = lambda function, *arguments: function(head, *arguments)
        register_fsdp_forward_method(head, "call_sharded")
        embedding.set_unshard_in_backward(False)  # Its gradient does not depend on its weights.
    by_layer = [[each for each in layer.modules() if isinstance(each, FSDPModule)] for layer in layers]
    first, last = ([], []) if tied else ([[embedding]], [[head]])
    for current, following in pairwise([[model], [decoder], *first, *by_layer, *last]):
        current[0].set_modules_to_forward_prefetch(following)
    for current, following in pairwise([*last, [decoder], *reversed(by_layer)]):
        current[0].set_modules_to_backward_prefetch(following)


def _never_rounded(layer: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that are used in fp32: the decay's `A_log` and `dt_bias`, norms and convolutions."""
    return [
        parameter
        for module in layer.modules()
        for parameter in module.parameters(recurse=False)
        if parameter.dim() == 1 or isinstance(module, nn.Conv1d)
    ]


def _head_unit(model: Model) -> Any:
    head = model.get_output_embeddings()
    return head if isinstance(head, FSDPModule) else model


def _call_model(model: Model, function: Callable[..., Any], *arguments: Any) -> Any:
    """Make the call, and keep the head gathered if a backward pass will follow, since that begins with the head."""
    learning = torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters())
    _head_unit(model).set_reshard_after_forward(not learning, recurse=False)
    return function(model, *arguments)


def reshard(model: Model) -> None:
    """Put the head's shards back, in case a pass with gradients had no backward pass."""
    if isinstance(model, FSDPModule):
        _head_unit(model).set_reshard_after_forward(True, recurse=False)
        _head_unit(model).reshard()
