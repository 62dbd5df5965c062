"""These functions put a step's models, inference engines and judges on its devices, with checked kernels."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from uuid import uuid4

import torch

from posttrain.distributed.mesh import all_gather, device, mesh
from posttrain.distributed.visible import visible_devices
from posttrain.inference.engine import EnginePool, InferenceEngine, gpu_groups, open_engine
from posttrain.inference.judge_server import serve_judge
from posttrain.inference.remote import EngineListener, run_engines
from posttrain.inference.rollout import Tick
from posttrain.model.experts import moe_blocks
from posttrain.model.forward import ModelRunner
from posttrain.model.kernels.hooks import PORTABLE, why_not_packed
from posttrain.model.kernels.selection import check_split_kernels, choose_kernels
from posttrain.model.load import Model, load_model
from posttrain.model.routing import MoeModelRunner
from posttrain.plan.frozen import frozen_model_fault
from posttrain.recipe.merge import is_external
from posttrain.recipe.rewards import Judge, Reward
from posttrain.recipe.stages import Stage
from posttrain.recipe.stages.base import FROZEN, FROZEN_ADAPTER
from posttrain.recipe.stages.options import VLLM_TUNING
from posttrain.rewards.scorer import Scorer
from posttrain.sizing.choice import choose_layout
from posttrain.sizing.dims import LoadOptions, ModelDims, read_config
from posttrain.sizing.layout import Layout
from posttrain.sizing.megatron import architecture_fault
from posttrain.sizing.memory import CPU_BUDGET, GIB, Devices
from posttrain.steps.scoring import open_scorer
from posttrain.utils.errors import InputError
from posttrain.worker.context import Context, Result
from posttrain.worker.nodes import NodeWatch, helper_on_other_nodes

_NEEDS_VLLM = "needs vLLM, which this image or install lacks. The ROCm flavours of the vllm image have it."


def open_model(
    context: Context, folder: Path, training: bool = False, loading: LoadOptions | None = None
) -> tuple[Model, dict[str, str]]:
    """Load a model, and return it with the implementation that each kernel uses."""
    model = load_model(folder, training, loading=loading or context.loading)
    kernels, faults = choose_kernels(model, device())
    for fault in faults:
        context.warn(fault)
    return model, kernels


def open_runner(context: Context, folder: Path, stage: Stage, reserved: float = 0) -> tuple[ModelRunner, Result]:
    """Load a model to train, and return with it what the manifest records of how it runs."""
    model, kernels = open_model(context, folder, training=True)
    if stage.pack and (fault := why_not_packed(model)):
        context.warn(f"Batches are padded, not packed, which is slower: {fault}.")
    shape, predicted = ModelDims.of(model.config.to_dict()), None
    layout = Layout(stage.micro_batch_tokens or CPU_BUDGET, offload=bool(stage.offload_activations))
    if not shape and (keys := stage.resources.parallel_keys):
        raise InputError(f"resources.{keys[0]} needs the model's sizes, which its config names in an unknown way.")
    if shape:
        gpu = device().type == "cuda"
        size = min(all_gather(_gpu_memory())) if gpu else None
        compiled = gpu and PORTABLE not in (kernels.get("attention"), kernels.get("delta_rule"))
        devices = Devices(mesh().size, gpu, size, compiled, _nodes(context), reserved, _frozen_dims(context))
        layout, predicted = choose_layout(shape, stage, devices)
        if size and predicted > size:
            context.warn(
                f"With these kernels, the longest row is predicted to need {predicted / GIB:.0f} GiB, and the "
                f"device has {size / GIB:.0f}. Try a smoke run, or lower max_length."
            )
    if moe_blocks(model) and not why_not_packed(model):
        balance = stage.router_loss if stage.router == "balanced" else 0
        forward: ModelRunner = MoeModelRunner(model, layout, stage.pack, balance)
    elif stage.router == "balanced":
        raise InputError("`router: balanced` is for the mixtures of experts of Qwen3, Qwen3-Next and Qwen3.5.")
    else:
        forward = ModelRunner(model, layout, stage.pack)
    check_split_kernels(model, kernels, device(), forward.context)
    sizes = {"micro_batch_tokens": layout.budget, "predicted_memory_gib": predicted and round(predicted / 2**30, 2)}
    print(f"Kernels: {kernels}. {'Packed' if forward.packed else 'Padded'} to {layout.budget} tokens.")
    if layout.summary:
        print(f"Layout: {layout.summary}.")
    return forward, {"kernels": kernels, "packed": forward.packed, "layout": asdict(layout)} | sizes


def open_frozen_models(context: Context, forward: ModelRunner) -> dict[str, ModelRunner]:
    """Load the frozen models that the stage declares, by name. They take the trained model's layout."""
    stage, frozen = context.stage, {}
    for name, source in stage.frozen_models.items():
        if source is None:
            model, kernels = open_model(context, context.model)
        else:  # In a quantised recipe, an earlier stage is the base with an adapter of its own.
            folder, adapter = context.inputs[FROZEN + name] / "model", context.inputs.get(FROZEN_ADAPTER + name)
            if is_external(source) and (fault := frozen_model_fault(folder, context.model, stage)):
                raise InputError(f"The {name} {source} {fault}.")
            loading = replace(context.loading, adapter=adapter and adapter / "model")
            model, kernels = open_model(context, folder, loading=loading)
        frozen[name] = ModelRunner(model.requires_grad_(False), forward.layout, stage.pack)
        check_split_kernels(model, kernels, device(), frozen[name].context)
    return frozen


def _gpu_memory() -> int:
    """Round to whole GiB, as a site gives it, so that the job chooses what `plan` showed. An MI250X has 63.98."""
    return GIB * round(torch.cuda.get_device_properties(device()).total_memory / GIB)


def _nodes(context: Context) -> int:
    """Return the nodes that the ranks lie on. A step may run on its first node alone."""
    nodes = context.spec.allocation.nodes if context.spec and context.spec.allocation else 1
    return 1 if mesh().size % nodes else nodes


def _frozen_dims(context: Context) -> tuple[ModelDims, ...]:
    """Return the sizes of the frozen models that are not the recipe's own, and so may differ from the trained one."""
    models = context.stage.frozen_models.items() if any(name.startswith(FROZEN) for name in context.inputs) else ()
    folders = [context.inputs[FROZEN + name] / "model" for name, model in models if model and is_external(model)]
    return tuple(filter(None, (ModelDims.of(read_config(folder)) for folder in folders)))


def job_devices(context: Context, stage: Stage) -> Devices:
    """Return the step's devices. On a CPU they are processes: by default one, and one more to sample ahead."""
    gpus, allocation = torch.cuda.device_count(), context.spec and context.spec.allocation
    nodes, asked = allocation.nodes if allocation else 1, stage.resources.devices
    if not gpus:
        return Devices(nodes * (asked or stage.cpu_processes), gpu=False, nodes=nodes)
    if (asked or 0) > gpus:
        raise InputError(f"resources.devices is {asked}, and this machine shows {gpus}.")
    count = asked or min(gpus, allocation.gpus if allocation else gpus)
    return Devices(nodes * count, True, _gpu_memory(), compiled=True, nodes=nodes, frozen=_frozen_dims(context))


def _devices(context: Context, width: int) -> list[str | None]:
    """Return the GPUs of each engine, or None for a CPU process. Judges that the job serves take the last GPUs."""
    asked, gpus, spec = context.settings["resources"].get("devices"), torch.cuda.device_count(), context.spec
    if not gpus:
        return [None] * max(1, (asked or 1) // width)
    free = gpus - (spec.step.needs.judge_devices if spec else 0)
    if free < (asked or width):
        raise InputError(f"Evaluation needs {asked or width} GPUs beside those of its judges, and has {max(0, free)}.")
    return gpu_groups(asked or free, width)


@contextmanager
def _remote_engines(
    context: Context,
    width: int,
) -> Iterator[tuple[list[Connection], Tick]]:
    """Yield the connections to engines on all GPUs of the step's other nodes, and a check that those are alive."""
    if not (context.spec and (allocation := context.spec.allocation) and allocation.nodes > 1):
        yield [], lambda: None
        return
    gpus = min(allocation.gpus, torch.cuda.device_count())
    listener, watch = EngineListener(Path(allocation.meeting) / f"key-{uuid4().hex}"), NodeWatch(context.spec)
    with helper_on_other_nodes(context.spec, run_engines, **listener.address, gpus=gpus, width=width):
        yield listener.accept((allocation.nodes - 1) * max(1, gpus // width), watch.check), watch.check


@contextmanager
def open_inference(
    context: Context, seed: int = 0, to_train: bool = False, engine: str | None = None
) -> Iterator[tuple[InferenceEngine, Result]]:
    """Yield the step's model on all its devices, and how it runs. With `to_train`, an untrainable one is refused."""
    folder, width = context.model, context.settings["resources"].get("tensor_parallel", 1)
    engine, tokens = engine or context.settings["engine"], context.settings["batch_tokens"]
    devices, tick = _devices(context, width), partial(context.progress, 0, None, "loading")
    if engine == "vllm" and to_train and width == 1:
        with closing(EnginePool(devices[:1])) as trial:
            trial.open(folder, "transformers", tokens, seed, tick)
    # A process of its own gives the GPU's memory back when it ends, which a step's next model or engine needs.
    in_process = devices == [None] and engine != "vllm"
    with (
        _remote_engines(context, width) as (remote, watch),
        closing(EnginePool([] if in_process and not remote else devices, remote, watch)) as pool,
    ):
        if pool.workers:
            inference: InferenceEngine = pool
            kernels, warnings = pool.open(folder, engine, tokens, seed, tick, context.loading, width)
        else:
            inference, kernels, warnings = open_engine(folder, engine, tokens, seed, context.loading)
        for warning in warnings:
            context.warn(warning)
        yield inference, {"engine": engine, "devices": len(devices) + len(remote), "kernels": kernels}


def choose_engine(stage: Stage) -> str:
    """Name the stage's engine. On a GPU there is no fallback to transformers, which would cost many times the hours."""
    rollouts = stage.rollouts
    assert rollouts is not None
    if stage.on_verl and not all(map(find_spec, ("verl", "ray", "transfer_queue"))):
        raise InputError("`backend: verl` needs the vllm image or the `verl` extra. `backend: trl` needs neither.")
    if rollouts.uses_vllm and find_spec("vllm"):
        return "vllm"
    # This goes by torch's build, so that a login node answers as the job would.
    insists = rollouts.engine or torch.version.hip or torch.version.cuda
    if rollouts.uses_vllm and (insists or rollouts.verl.dump(exclude_none=True, include=VLLM_TUNING)):
        raise InputError(f"The stage {_NEEDS_VLLM} `engine: transformers` samples without it, slowly.")
    return "transformers"


def check_engines(stage: Stage | None, base: Path, others: list[Path]) -> None:
    """Refuse a stage or a served model that this install cannot run. Models that are not yet fetched are skipped."""
    served = [*others, *([base] if stage and stage.rollouts and choose_engine(stage) == "vllm" else [])]
    if others and not find_spec("vllm"):
        raise InputError(f"A judge with `serve`, or `eval.engine: vllm`, {_NEEDS_VLLM}")
    if stage and stage.megatron and base.exists() and (fault := architecture_fault(read_config(base))):
        raise InputError(f"verl.megatron cannot train this model: {fault}. Without that key it is sharded with FSDP2.")
    for folder in served:
        names = read_config(folder).get("architectures") or [] if folder.exists() else []
        if names and not any(f'"{name}"' in _vllm_registry() for name in names):
            raise InputError(f"This vLLM cannot serve {names[0]}. Of Qwen3.5 it may know the multimodal layout only.")


def _vllm_registry() -> str:
    """Return the text of vLLM's list of models, since importing vLLM on a login node looks for a GPU."""
    found = find_spec("vllm")
    assert found and found.origin
    return Path(found.origin).with_name("model_executor").joinpath("models", "registry.py").read_text()


@contextmanager
def scorer_with_judges(context: Context, rewards: Sequence[Reward], task: str = "") -> Iterator[Scorer]:
    """Yield the step's scorer, while the judges that the job serves run on the last of this node's GPUs."""
    free, ready = visible_devices(os.environ, torch.cuda.device_count()), list(rewards)
    with ExitStack() as servers:
        for number, reward in enumerate(rewards):
            if isinstance(reward, Judge) and reward.serve:
                if 0 < len(free) <= reward.serve.devices:
                    raise InputError(f"The judge '{reward.label}' needs GPUs of its own, and would leave none.")
                free, own = free[: -reward.serve.devices], free[-reward.serve.devices :]
                folder = context.inputs[f"reward/{task or number}"] / "model"
                heartbeat = partial(context.progress, 0, None, "starting a judge")
                ready[number] = servers.enter_context(serve_judge(reward, folder, own, heartbeat))
        yield open_scorer(context, ready, task)
