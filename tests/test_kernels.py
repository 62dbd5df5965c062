from dataclasses import replace

import pytest
import torch
from families import stand_ins

from posttrain.errors import StepError
from posttrain.model import kernels
from posttrain.model.forward import check_forward
from posttrain.model.hooks import Kernels
from posttrain.model.load import device, load_model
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
