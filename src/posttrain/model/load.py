"""This module loads the text part of a model, and refuses one whose tensors are missing or could not be saved again."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import Parameter
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from posttrain.chat.render import Renderer
from posttrain.distributed.mesh import device, mesh
from posttrain.model.adapter import named_weights
from posttrain.model.kernels.hooks import Kernels, install_kernels
from posttrain.model.precision import compute_dtype
from posttrain.model.prefixes import PLACEHOLDER, install_prefixes
from posttrain.model.quantized import keep_trainable, nf4_options, with_adapter
from posttrain.model.read import StoredWeights
from posttrain.model.save import UNTRAINED, tensor_specs
from posttrain.sizing.dims import PLAIN_LOAD, LoadOptions, read_config, remote_code_error
from posttrain.utils.errors import InputError

Model = Any
"""This is a causal language model of transformers, which PEFT may have wrapped."""


def mixed_precision(keep_casts: bool = True) -> AbstractContextManager[Any]:
    """Return bf16 autocast on a GPU, whatever the weights' type. Kept casts are an unsharded copy of the model."""
    enabled = compute_dtype() == torch.bfloat16
    return torch.autocast(device().type, torch.bfloat16, enabled=enabled, cache_enabled=keep_casts)


def load_model(folder: Path, training: bool = False, loading: LoadOptions = PLAIN_LOAD) -> Model:
    """Load the weights. Those to be trained are fp32, since a small update rounds to nothing in bf16.

    Among several ranks the parameters are on the `meta` device, until `shard` has divided and materialised them.
    A quantised one is whole on every rank's device, and its trainer adds the adapter.
    """
    dtype = torch.float32 if training and not loading.quantized else compute_dtype()
    try:
        config = _own_config(folder)
        # For the text part of a multimodal model, transformers ignores `dtype` and follows the text config.
        config.get_text_config().dtype = dtype
        if loading.quantized:
            model = _read_weights(folder, config, dtype, **nf4_options(device(), dtype))
            keep_trainable(model)
        else:
            model = (_read_weights if mesh().size == 1 else _defer_weights)(folder, config, dtype)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise remote_code_error(folder) from None
        raise InputError(f"transformers cannot load the model in {folder}: {error}") from None
    # A base's own sampling settings would otherwise leak into rollouts and scores.
    model.generation_config = GenerationConfig()
    install_kernels(model, Kernels())
    if loading.prefixes:
        install_prefixes(model, loading.prefixes, Renderer(folder).encoder.encode(PLACEHOLDER)[-1])
    if loading.quantized:
        return model if training else with_adapter(model, loading.adapter)
    return model.to(device()) if mesh().size == 1 else model


def _own_config(folder: Path) -> Any:
    """Read the config with transformers' own class. Those that vLLM registers in AutoConfig cannot build a model."""
    name = CONFIG_MAPPING_NAMES.get(read_config(folder).get("model_type"))
    return getattr(transformers, name or "AutoConfig").from_pretrained(folder, trust_remote_code=False)


def _read_weights(folder: Path, config: Any, dtype: torch.dtype, **options: Any) -> Model:
    tensor_specs(folder)  # It names a damaged file.
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True, trust_remote_code=False, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise _missing_error(folder, missing)
    if lost := _not_stored(model, StoredWeights(folder, model)):
        raise _rearranged_error(folder, lost)
    return model


def without_weights(config: Any, dtype: torch.dtype) -> Model:
    """Build a model whose parameters are on the `meta` device. Its buffers, such as the rotary ones, are real."""
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    model.tie_weights()
    return model.eval()


def empty_model(folder: Path) -> Model:
    """Return the folder's model with its parameters on `meta`, once the files' headers show that it can be read."""
    return _defer_weights(folder, _own_config(folder), torch.float32)


def _defer_weights(folder: Path, config: Any, dtype: torch.dtype) -> Model:
    """Build the model that `_read_weights` would, and check from the files' headers that it can be read later."""
    tensor_specs(folder)  # It names a damaged file.
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} holds quantised weights, which cannot be sharded. Use the unquantised model.")
    stored = StoredWeights(folder, model := without_weights(config, dtype))
    if any(stored.differ(names) for names, _ in named_weights(model)):
        # transformers also unties a head that is stored with values of its own.
        head = model.get_output_embeddings()
        head.weight = Parameter(torch.empty_like(head.weight))
    buffers = {name: each for name, each in model.state_dict(keep_vars=True).items() if not each.is_meta}
    if lost := _not_stored(model, stored) + [name for name in buffers if name not in stored.tensors]:
        leftovers = not all(map(UNTRAINED.search, stored.unused))
        raise (_rearranged_error if leftovers else _missing_error)(folder, sorted(lost))
    for name, buffer in buffers.items():
        stored.read_into([name], buffer)
    model.weights_folder = folder
    return model


def _not_stored(model: Model, stored: StoredWeights) -> list[str]:
    return [names[0] for names, weight in named_weights(model) if not stored.holds(names, weight)]


def _missing_error(folder: Path, names: list[str]) -> InputError:
    return InputError(f"{folder} lacks {len(names)} tensors that its config declares, such as {names[0]}.")


def _rearranged_error(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"transformers rearranges the tensors of {folder} as it loads them ({names[0]}), so they could not be "
        "saved in the same layout. This architecture is not supported."
    )


def add_adapter(model: Model, config: LoraConfig) -> Model:
    """Wrap the model with a new adapter. It starts from the same numbers whether or not the weights are read yet."""
    unread = [each for each in model.parameters() if each.is_meta]
    # PEFT moves what it has drawn to its layer's device, and `meta` would lose it. These zeros take no memory.
    for parameter in unread:
        _replace(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    adapted = get_peft_model(model, config)
    for parameter in unread:
        _replace(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    if unread:
        StoredWeights(model.weights_folder, adapted).read_token_rows(adapted)
    return adapted


@torch.no_grad()
def materialize(model: Model) -> Model:
    """Put the parameters that are on `meta` on the device, and read this rank's part of each from the files."""
    if unread := [(names, weight) for names, weight in named_weights(model) if weight.is_meta]:
        for _, weight in unread:
            _replace(weight, torch.empty_like(weight, device=device()))
        model.to(device())  # The buffers move, and FSDP takes up the new memory.
        read_parameters(model, unread)
    return model


def read_parameters(model: Model, parameters: list[tuple[list[str], Tensor]]) -> None:
    stored = StoredWeights(model.weights_folder, model)
    for names, weight in parameters:
        stored.read_into(names, weight)


def _replace(parameter: Tensor, values: Tensor) -> None:
    """Give a parameter other memory. It stays the same object, so tied weights stay tied, unlike with `to_empty`."""
    torch.utils.swap_tensors(parameter, Parameter(values, parameter.requires_grad))
