"""Vectors from a PEFT adapter, and a model that reads them in its residual stream."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.prefixes import PrefixIndex, insert_prefix, prefix_ids
from posttrain.inference.generate import sample
from posttrain.inference.rollout import Sampling
from posttrain.merge.directions import Adapter
from posttrain.model.forward import ModelRunner
from posttrain.model.kernels.hooks import Kernels, install_kernels
from posttrain.model.prefixes import install_prefixes
from posttrain.recipe.load import load_recipe
from posttrain.recipe.source import Source
from posttrain.sizing.dims import prefix_id
from posttrain.steps.vectors import write_vectors
from posttrain.utils.errors import InputError
from support.commands import command
from support.families import make_model
from support.llama import write_llama
from support.messages import user
from support.tensors import assert_same_gradient, gradient

MODULES = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
PATTERNS = {"use_rslora": True, "rank_pattern": {"up_proj": 6}, "alpha_pattern": {"o_proj": 9}}


def write_adapter(llama, folder, **options):
    torch.manual_seed(0)
    options = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig(**options))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("options", [{}, PATTERNS])
def test_the_vectors_are_the_updates_singular_directions_on_the_residual_side_by_rank(llama, tmp_path, options):
    model = write_adapter(llama, tmp_path, **options)
    vectors = Adapter(tmp_path).directions(2, 5).float()
    assert vectors.shape == (5, 2 * 7, 32)
    for place, (layer, name) in enumerate((layer, name) for layer in range(2) for name in MODULES):
        update = model.get_submodule(f"base_model.model.model.layers.{layer}.{name}").get_delta_weight("default")
        left, values, right = torch.linalg.svd(update.detach().double())
        exact = (left.T if name.endswith(("o_proj", "down_proj")) else right)[:5] * values[:5, None]
        exact *= exact.gather(1, exact.abs().argmax(1, keepdim=True)).sign()
        torch.testing.assert_close(vectors[:, place], exact.float(), rtol=2**-8, atol=1e-6)


def test_the_command_keeps_every_place_for_an_adapter_of_fewer_ranks_and_projections(llama, tmp_path):
    write_adapter(llama, tmp_path / "a/model", r=2, target_modules=["v_proj", "embed_tokens"])
    write_adapter(llama, tmp_path / "b/model", layers_to_transform=[0], target_modules=["q_proj"])
    done = command("vectors", "a/model", "b/model", "--out", "out", cwd=tmp_path)
    assert "224 vectors of 32" in done.stdout and "a-model also changes" in done.stderr
    first, second = (load_file(tmp_path / f"out/{name}-model.safetensors")["singular_directions"] for name in "ab")
    assert first.shape == second.shape == (16, 14, 32)
    assert first.any(-1).nonzero().tolist() == [[0, 2], [0, 9], [1, 2], [1, 9]]
    write_vectors({"a-model": str(tmp_path / "a/model")}, str(tmp_path / "out"), 16, None)
    with pytest.raises(InputError, match="holds other vectors"):
        write_vectors({"a-model": str(tmp_path / "b/model")}, str(tmp_path / "out"), 16, None)


def test_an_untrained_adapter_is_refused(llama, tmp_path):
    write_adapter(llama, tmp_path, init_lora_weights=True)
    with pytest.raises(InputError, match="changes nothing"):
        Adapter(tmp_path).directions(2, 16)


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "user\nBe brief."}]])
def test_the_placeholders_open_the_user_s_message_with_a_tag_for_each_rank(tmp_path, system):
    renderer = Renderer(model := write_llama(tmp_path / "model", layers=3))
    save_file({"v": torch.ones(2, 3, 32)}, path := tmp_path / "v.safetensors")
    index, source = PrefixIndex([path], model), Source(path="rows", prefixes=str(tmp_path), inject="residual")
    prefix = prefix_ids(index.of({"prefix": path.name}, source), renderer)
    found = insert_prefix(TokenSequence.of(renderer.prompt([*system, user("What is it?")]), [7]), prefix, renderer)
    (mark,) = renderer.encoder.encode("#")
    shown = [mark if id < 0 else id for id in found.ids]
    assert shown == [*renderer.prompt([*system, user("Rank 1:###\nRank 2:###\nWhat is it?")]), 7]
    assert sum(found.mask) == 1 and found.mask[-1]
    with pytest.raises(InputError, match="Give its source `inject: residual`"):
        index.of({"prefix": path.name}, source.model_copy(update={"inject": None}))
    with pytest.raises(InputError, match="needs a layer after layer 1"):
        PrefixIndex([path], write_llama(tmp_path / "shallow")).of({"prefix": path.name}, source)


def test_the_shipped_recipe_reads_its_vectors_in_the_residual_stream():
    recipe = load_recipe("70b-nf4")
    assert recipe.stages["grpo"].data[0].inject == recipe.eval.tasks["held-out"].data[0].inject == "residual"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_sampling_and_training_add_each_direction_after_layer_1_at_the_state_s_length(tmp_path, family):
    def three_layers():
        if family != "llama":
            return make_model(family)
        return AutoModelForCausalLM.from_pretrained(write_llama(tmp_path / "llama", layers=3))

    plain, model, vectors = three_layers(), three_layers(), torch.randn(2, 4, 32) * torch.rand(2, 4, 1)
    vectors[1, 2] = 0
    save_file({"v": vectors}, tmp_path / "v.safetensors")
    install_kernels(model, Kernels())
    install_prefixes(model, (tmp_path / "v.safetensors",), 9)
    block = [prefix_id(0, residual=True)] * 4
    prompt = [3, 4, *block, 5, *block, 6, 7]
    places = [place for place, id in enumerate(prompt) if id < 0]

    def add(layer, given, hidden):
        hidden, own = hidden.clone(), hidden[0, places]
        lengths = vectors.flatten(0, 1).norm(dim=-1, keepdim=True)
        hidden[0, places] = own + own.norm(dim=-1, keepdim=True) * vectors.flatten(0, 1) / lengths.clamp(min=1e-9)
        return hidden

    plain.model.layers[1].register_forward_hook(add)
    # The shorter prompt makes the batch padded.
    rollouts = sample(model, [prompt, prompt, [3, 4]], Sampling([1], 5, 1))[:2]
    exact = []
    for each in rollouts:
        logits = plain(torch.tensor([[9 if id < 0 else id for id in prompt] + each.ids])).logits
        exact.append(logits[0, len(prompt) - 1 : -1].log_softmax(-1).gather(1, torch.tensor(each.ids)[:, None])[:, 0])
    exact = torch.cat(exact)
    assert [logp for each in rollouts for logp in each.logps] == pytest.approx(exact.tolist(), abs=1e-4)
    wanted = gradient(plain, [{"loss": exact.mean()}])
    sequences = [TokenSequence.of(prompt, each.ids) for each in rollouts]
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for pack in (True, False):
        forward = ModelRunner(model, pack=pack)
        loss = forward.score(forward.trees(sequences)).logps.mean()
        # Another pass comes between this one and its recomputation, as a reference's would.
        forward.score(forward.trees([TokenSequence.of([3, 4], [5])]))
        assert_same_gradient(gradient(model, [{"loss": loss}]), wanted)
