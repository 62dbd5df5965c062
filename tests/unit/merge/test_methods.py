"""`slerp`, `ties` and `dare_ties` in slices, against their definitions on whole tensors."""

import math

import pytest
import torch
from safetensors.torch import save_file

from posttrain.merge import arithmetic
from posttrain.merge.merge import merge
from posttrain.merge.selection import select_checkpoints
from posttrain.recipe.merge import MergeOptions
from posttrain.utils.errors import InputError
from support.tensors import weights

SHAPES = {"matrix": (70, 130), "wide": (2, 6000), "stack": (3, 80, 70), "scalar": (), "empty": (0, 4)}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(arithmetic, "SLICE", 5000)


def write_models(folder, dtype, distance=0.02):
    """Write an anchor and three models. In bf16 their differences are coarse, so that many are equal."""
    torch.manual_seed(0)
    anchor = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    for index in range(4):
        own = {name: (x + bool(index) * distance * torch.randn_like(x)).to(dtype) for name, x in anchor.items()}
        (folder / str(index)).mkdir()
        same = {"same": anchor["matrix"].to(dtype).clone(), "ids": torch.arange(5)}
        save_file(own | same, folder / f"{index}/model.safetensors")
    return [folder / str(index) for index in range(4)]


def merged(paths, anchor, **blend):
    out = paths[0].with_name(f"out-{len(list(paths[0].parent.iterdir()))}")
    merge(select_checkpoints(paths, options := MergeOptions(**blend)), options, out, anchor)
    return weights(out)


def trimmed(difference, density):
    order = difference.abs().flatten().argsort(descending=True, stable=True)
    mask = torch.zeros(difference.numel()).index_fill(0, order[: max(1, int(density * difference.numel()))], 1)
    return difference * mask.view_as(difference)


def elected(differences, factors, normalised):
    factors = torch.tensor(factors).view(-1, *[1] * differences[0].dim())
    changes = torch.stack(differences) * factors
    agrees = changes.sign() == torch.where(changes.sum(0) >= 0, 1, -1)
    divisor = (factors * agrees).sum(0)
    return (changes * agrees).sum(0) / (divisor.where(divisor != 0, 1) if normalised else 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("density", [1e-6, 0.2, 0.97, 1])
def test_ties_keeps_the_largest_differences_of_the_whole_tensor(tmp_path, dtype, density):
    anchor, *models = write_models(tmp_path, dtype)
    found = merged(models, anchor, method="ties", density=density, weights=[0.5, 1, 2], scale=1.25)
    start, others = weights(anchor), list(map(weights, models))
    for name in SHAPES:
        differences = [each[name].float() - start[name].float() for each in others]
        kept = [trimmed(each, density) if each.numel() else each for each in differences]
        exact = start[name].float() + 1.25 * elected(kept, [0.5, 1, 2], normalised=True)
        assert torch.equal(found[name], exact.to(dtype)), name
    assert torch.equal(found["same"], start["same"]) and torch.equal(found["ids"], start["ids"])


def test_dare_keeps_a_seeded_share_with_the_whole_difference_s_norm(tmp_path):
    anchor, *models = write_models(tmp_path, torch.float32)
    start, options = weights(anchor)["stack"], {"method": "dare_ties", "density": 0.3}
    whole = weights(models[0])["stack"] - start
    change = merged(models[:1], anchor, **options)["stack"] - start
    kept = change != 0
    assert kept.float().mean() == pytest.approx(0.3, abs=0.02)
    assert not torch.equal(kept[0], kept[1])
    torch.testing.assert_close(change, whole * kept * whole.abs().sum() / (whole * kept).abs().sum())
    assert torch.equal(merged(models[:1], anchor, **options)["stack"] - start, change)
    assert not torch.equal(merged(models[:1], anchor, **options, seed=1)["stack"] - start, change)
    # Each model has a mask of its own.
    twice = merged([models[0], models[0]], anchor, **options)["stack"] != start
    assert twice.float().mean() == pytest.approx(1 - 0.7**2, abs=0.02)
    differences = [weights(each)["stack"] - start for each in models]
    everything = merged(models, anchor, method="dare_ties", density=1, weights=[0.5, -1, 2])["stack"]
    torch.testing.assert_close(everything, start + elected(differences, [0.5, -1, 2], normalised=False))


@pytest.mark.parametrize("distance", [0.005, 1])
def test_slerp_follows_the_arc_or_for_nearly_parallel_tensors_the_line(tmp_path, distance):
    anchor, model, *_ = write_models(tmp_path, torch.float32, distance)
    found, first, second = merged([model], anchor, method="slerp", scale=0.3), weights(anchor), weights(model)
    for name in ("matrix", "wide", "stack"):
        a, b = first[name].double(), second[name].double()
        angle = math.acos((a * b).sum() / a.norm() / b.norm())
        arc = (math.sin(0.7 * angle) * a + math.sin(0.3 * angle) * b) / math.sin(angle)
        torch.testing.assert_close(found[name], (arc if distance == 1 else a.lerp(b, 0.3)).float(), rtol=0, atol=1e-6)
    assert torch.equal(found["same"], first["same"])
    torch.testing.assert_close(merged([anchor, model], None, method="slerp", scale=0.3), found, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["slerp", "ties", "dare_ties"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_refused_even_if_it_is_dropped(tmp_path, method, value):
    anchor, model, *_ = write_models(tmp_path, torch.float32, 1)
    (damaged := {name: each.clone() for name, each in weights(model).items()})["stack"][2, 3, 4] = value
    save_file(damaged, model / "model.safetensors")
    with pytest.raises(InputError, match=f"stack in {model} holds non-finite"):
        merged([model], anchor, method=method, **{} if method == "slerp" else {"density": 0.01})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 2 --density 0.5", "density is for the methods ties and dare_ties"),
        ("1 2 --method ties --anchor 0 --density 0", "--density: Input should be greater than 0"),
        ("1 2 --method ties --anchor 0 --density 50", "--density: Input should be less than or equal to 1"),
        ("1 2 --method slerp --weights 1,2", "slerp takes no weights"),
    ],
)
def test_options_that_do_not_suit_the_method_are_refused(project, words, message):
    outcome = project("merge", *words.split(), "--out", "out")
    assert outcome.status == 2 and message in outcome.err


def test_slerp_takes_two_models_and_ties_an_anchor(tmp_path):
    anchor, *models = write_models(tmp_path, torch.float32)
    for paths, start, method, message in [
        (models, None, "slerp", "between two models, and 3 are named"),
        (models[:2], anchor, "slerp", "takes no anchor with two models"),
        (models[:1], None, "slerp", "needs an anchor"),
        (models, None, "ties", "needs an anchor"),
    ]:
        with pytest.raises(InputError, match=message):
            merged(paths, start, method=method)
