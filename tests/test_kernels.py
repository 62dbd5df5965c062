from dataclasses import replace

import pytest
import torch
from families import stand_ins

from posttrain.chat.render import Sequence
from posttrain.errors import StepError
from posttrain.model import forward, kernels
from posttrain.model.forward import Forward, check_forward
from posttrain.model.hooks import Kernels
from posttrain.model.load import device, load_model
from posttrain.model.tree import Tree
from posttrain.steps import models

OPERATIONS = list(kernels.MODULES)


def with_wrong_backward(kernel):
    def faulty(*tensors):
        output = kernel(*tensors).clone()
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient.roll(1, -1))
        return output

    return faulty


def leaking(kernel):
    """It takes the row for one sequence."""

    def faulty(*arguments):
        row = arguments[-1]
        return kernel(*arguments[:-1], type(row)([row.segments[0]._replace(end=row.length)], row.device))

    return faulty


@pytest.mark.parametrize(
    ("operation", "damage", "cause"),
    [
        *((operation, with_wrong_backward, "in its gradient") for operation in OPERATIONS),
        ("delta_rule", leaking, "in its output"),
        ("attention", lambda kernel: None, "fails (TypeError"),
    ],
)
def test_a_wrong_kernel_is_replaced_loudly_and_the_others_stay(base, monkeypatch, operation, damage, cause):
    offered = {name: getattr(stand_ins(), name) for name in OPERATIONS}
    offered[operation] = damage(offered[operation])
    monkeypatch.setattr(kernels, "is_offered", lambda name, device: True)
    monkeypatch.setattr(kernels, "compiled", lambda name: {name: offered[name]})
    model = load_model(base)
    with torch.no_grad():
        paths, (warning,) = kernels.choose_kernels(model, device())
    assert operation in warning and cause in warning
    assert paths == kernels.MODULES | {operation: "portable"}
    check_forward(model)


@pytest.mark.parametrize("offered", [False, True])
def test_the_check_and_the_kernels_work_in_a_gpu_s_precision(base, monkeypatch, offered):
    monkeypatch.setitem(kernels.COMPUTED_IN, "cpu", torch.bfloat16)
    monkeypatch.setattr(kernels, "is_offered", lambda name, device: offered)
    monkeypatch.setattr(kernels, "compiled", lambda name: {name: getattr(stand_ins(), name)})
    model, tree = (
        load_model(base, training=True).cpu(),
        Tree([Sequence.of([5, 6], [7, 8, n]) for n in (9, 10)] + [Sequence.of([5, 6], [3, 4])]),
    )
    exact = Forward(model).score([tree]).logps
    assert kernels.choose_kernels(model, torch.device("cpu"))[1] == []
    monkeypatch.setattr(forward, "mixed_precision", lambda **_: torch.autocast("cpu", torch.bfloat16))
    rounded = Forward(model).score([tree]).logps
    rounded.sum().backward()
    assert 0 < (rounded - exact).abs().max() < 0.05
    assert all(each.grad.isfinite().all() for each in model.parameters())


def test_a_device_on_which_even_plain_pytorch_is_wrong_trains_nothing(base, monkeypatch):
    wrong = replace(Kernels(), delta_rule=leaking(Kernels().delta_rule))
    monkeypatch.setattr(kernels, "is_offered", lambda name, device: False)
    monkeypatch.setattr(kernels, "Kernels", lambda: wrong)
    with pytest.raises(StepError, match="Even in plain PyTorch, delta_rule"):
        kernels.choose_kernels(load_model(base), device())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_installed_gpu_kernels_are_right(base):
    paths, _ = kernels.choose_kernels(load_model(base), device())
    assert paths == {
        name: library if kernels.is_offered(name, device()) else "portable" for name, library in kernels.MODULES.items()
    }


@pytest.mark.parametrize("build", ["rocm", "cpu"])
def test_a_job_that_cannot_use_its_gpus_does_not_train_on_the_cpu(monkeypatch, tmp_path, build):
    monkeypatch.setattr(torch.version, "hip", "6.4" if build == "rocm" else None)
    monkeypatch.setattr(models, "DRIVERS", [tmp_path] if build == "cpu" else [])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(StepError, match=r"has 8 GPUs on this node, and torch \S+ sees 0"):
        models.require_gpus(8)
