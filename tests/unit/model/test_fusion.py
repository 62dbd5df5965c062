"""The fused regions against transformers' layers, and what happens when they are compiled."""

from collections import Counter
from functools import partial

import pytest
import torch

from posttrain.model import fusion, head
from posttrain.model.forward import ModelRunner
from posttrain.model.kernels.hooks import why_not_packed
from posttrain.model.pointwise import install_pointwise, swiglu
from posttrain.model.precision import computing_in
from posttrain.sizing import memory
from posttrain.sizing.dims import PACKABLE
from support.families import gradients, make_model, one_at_a_time
from support.packing_cases import assert_exact, both, groups_of, on_a_cpu

pytestmark = on_a_cpu


@pytest.mark.parametrize(("family", "pack"), [*((family, True) for family in PACKABLE), ("qwen3_5_text", False)])
def test_fused_layers_equal_those_of_transformers(family, pack):
    plain, model = both(family, "portable", lora=False, checkpointing=True)
    for each in (plain, model):
        torch.manual_seed(0)
        for name, weight in each.named_parameters():
            if "norm" in name:
                weight.data += 0.3 * torch.randn_like(weight)
    install_pointwise(model)
    (sequences,), forward, used = groups_of([(5, [9, 4], False)]), ModelRunner(model, pack=pack), set()
    with fusion.compiled_by(lambda function: used.add(function.__name__) or function, checked=False):
        ours, theirs = forward.score(forward.trees(sequences)).logps, one_at_a_time(plain, sequences)
        ours.mean().backward()
    theirs.mean().backward()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert_exact(gradients(model), gradients(plain))
    assert why_not_packed(model) is None and {"_norm", "_norm_gradient"} <= used
    assert "_gate_gradient" in used or family == "qwen3_moe"


def test_a_long_row_that_is_not_compiled_runs_in_parts_with_the_same_result():
    plain, model = make_model("llama"), make_model("llama")
    install_pointwise(model)
    x, found = torch.randn(1, 2 * fusion.CHECKED_TOKENS[0] + 5, 32, requires_grad=True), []
    for norm in (plain.model.norm, model.model.norm):
        normed = norm(x)
        found.append([normed, *torch.autograd.grad(normed.sin().sum(), [x, norm.weight])])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def test_a_fused_model_still_samples_with_a_cache():
    plain, model = make_model("qwen3_5_text").eval(), make_model("qwen3_5_text").eval()
    install_pointwise(model)
    ids = torch.tensor([[3, 4, 5, 6]])
    cache = model(ids[:, :3], use_cache=True).past_key_values
    torch.testing.assert_close(model(ids[:, 3:], past_key_values=cache).logits, plain(ids).logits[:, 3:])


def test_each_region_is_one_graph_whatever_the_length_and_the_kind_of_pass():
    graphs = Counter()

    def counting(function):
        def backend(graph, _):
            graphs[function.__name__] += 1
            return graph.forward

        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def run(length, learning, fused=True):
        trees = forward.trees(groups_of([(2, [length], False)])[0])
        with torch.set_grad_enabled(learning):
            scores = forward.score(trees, weights=[1.0] * length if fused else None, z_weight=0.001 * length)
        if learning:
            (scores.total if fused else scores.logps.sum()).backward()

    torch.compiler.reset()
    forward = ModelRunner(both("qwen3_5_text", "portable", lora=False, checkpointing=True)[1])
    with computing_in(torch.bfloat16), fusion.compiled_by(counting):
        install_pointwise(forward.model)
        run(9, learning=True)
        run(9, learning=False)
        first = graphs.copy()
        # 31 gives as many tokens as there are channels, which torch could take for one size.
        for length, learning, fused in [(31, True, True), (1, True, True), (20, True, False), (50, False, False)]:
            run(length, learning, fused)
        assert fusion.take_faults() == []
    # The norms are those of the layers, the queries and the keys, and the gates those of the MLP and of attention.
    expected = {"_norm": 3, "_norm_gradient": 3, "_gate": 2, "_gate_gradient": 2, "_softmax": 1, "_softmax_gradient": 1}
    assert graphs == first == expected


def test_a_process_with_several_models_compiles_the_regions_of_all():
    """`doctor` trains four models, which have more norms than the eight graphs that torch allows one function."""
    with fusion.compiled_by(partial(torch.compile, backend="eager", fullgraph=True, dynamic=False), checked=False):
        for width in range(2, 12):
            swiglu(torch.ones(3, width), torch.ones(3, width))
        assert fusion.take_faults() == []


def no_compiler(function):
    def call(*_, **__):
        raise RuntimeError("No compiler was found")

    return call


def wrong_gradient(function):
    return (
        (lambda *tensors, **options: function(*tensors, **options)[::-1]) if "gradient" in str(function) else function
    )


def wrong_in_a_partial_block(function):
    def call(*tensors, **options):
        return function(*(x if len(x) % 64 == 0 else x.roll(1, 0) for x in tensors), **options)

    return call


def fails_later(function):
    return lambda *tensors, **options: (no_compiler if len(tensors[0]) == 5 else lambda f: f)(function)(
        *tensors, **options
    )


@pytest.mark.parametrize(
    ("compiler", "faults"), [(no_compiler, 2), (wrong_gradient, 1), (wrong_in_a_partial_block, 2), (fails_later, 2)]
)
def test_a_region_that_fails_or_is_wrong_runs_uncompiled_with_a_warning(compiler, faults):
    inputs = [torch.randn(5, 8, requires_grad=True) for _ in range(2)]
    expected = torch.nn.functional.silu(inputs[0]) * inputs[1]
    with fusion.compiled_by(compiler):
        found = swiglu(*inputs)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (found, expected)))
        assert len(fusion.take_faults()) == faults
        swiglu(*inputs)
        assert fusion.take_faults() == []


@pytest.mark.parametrize("weighted", [True, False])
def test_the_head_in_bf16_keeps_the_small_gradient_of_a_likely_target(monkeypatch, weighted):
    monkeypatch.setitem(memory.HEAD_CHUNK, True, 7)
    monkeypatch.setattr(head, "SOFTMAX_TOKENS", 3)
    monkeypatch.setattr(head, "PRODUCT_ROWS", 6)
    layer, targets = torch.nn.Linear(16, 16, bias=False), torch.arange(16)
    layer.weight.data = 10 * torch.eye(16)
    hidden, weights = torch.eye(16).requires_grad_(), torch.linspace(0.5, 2, 16)
    exact = weights @ layer(hidden).log_softmax(1).diag()
    with computing_in(torch.bfloat16):
        scores = head.score_whole(layer, hidden, targets, 1, weights if weighted else None, 0)
        found = torch.autograd.grad(scores.total if weighted else weights @ scores.logps, [hidden, layer.weight])
    torch.testing.assert_close(found, torch.autograd.grad(exact, [hidden, layer.weight]), atol=0, rtol=0.02)
