"""These steps train a stage, compute DPO's reference log-probs, and pretrain the `tiny` recipe's base."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

from posttrain.chat.render import Renderer
from posttrain.data import toy
from posttrain.data.examples import Prepared
from posttrain.distributed.mesh import barrier, is_first_rank, mesh
from posttrain.inference.vllm import Vllm
from posttrain.model.load import load_model
from posttrain.model.quantized import with_adapter
from posttrain.model.save import save_like
from posttrain.model.shard import shard
from posttrain.model.tiny import write_random_base
from posttrain.recipe.stages import Grpo, Stage
from posttrain.sizing.dims import ModelDims, context_length, read_config
from posttrain.sizing.placement import DevicePlacement, place_devices
from posttrain.steps.models import (
    choose_engine,
    job_devices,
    open_frozen_models,
    open_model,
    open_runner,
    scorer_with_judges,
)
from posttrain.steps.scoring import open_scorer, open_toolbox
from posttrain.store.checkpoints import STATES_FOLDER, KeptCheckpoints, checkpoint_name
from posttrain.tools.episodes import EpisodeRunner
from posttrain.train import metrics
from posttrain.train.algorithms import algorithm_for
from posttrain.train.algorithms.dpo import PairAlgorithm, write_reference
from posttrain.train.algorithms.grpo import GrpoAlgorithm
from posttrain.train.context import PROGRESS_FILE, TrainContext, TrainProgress
from posttrain.train.engines import TransformersEngine, VllmEngine
from posttrain.train.learner import TorchLearner
from posttrain.train.metrics import tracking
from posttrain.train.pretrain import pretrain
from posttrain.train.rollouts import RolloutEngine
from posttrain.train.scoring import RanksScorer
from posttrain.train.trainer import Trainer
from posttrain.train.verl import cluster
from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json
from posttrain.worker.context import Context, Result
from posttrain.worker.nodes import helper_on_other_nodes
from posttrain.worker.ranks import run_sharded


def train_stage(context: Context) -> Result:
    """Train a stage from its parent's model: in this process, in one for each device, or on veRL."""
    stage = context.stage
    if not stage.sharded:
        return _train(context)
    # Every node has the same number of ranks, although only the first gives GPUs to the judges.
    judged = stage.rollouts and stage.judge_devices
    ranks = _place_devices(context, stage).learners.per_node if judged else stage.resources.devices
    return run_sharded(_train, context, ranks)


def open_train_context(context: Context) -> TrainContext:
    """Open the stage's data, and find where its training starts. Every rank must call this."""
    context.silent = not is_first_rank()
    places = context.inputs["data"], context.work.scratch / "examples.arrow"
    data = Prepared(*places) if is_first_rank() else None  # The first rank unpacks it for all.
    barrier()
    fork, start = None, TrainProgress(data=context.origin("data"))
    if "fork" in context.inputs:
        if not (fork := context.inputs["fork"] / STATES_FOLDER / checkpoint_name(context.settings["fork"])).is_dir():
            raise InputError(f"{fork} was not kept. Train that stage again with --rerun.")
        # Other rows than the parent's are read from their beginning.
        saved = TrainProgress(**read_json(fork / PROGRESS_FILE))
        start = saved if saved.data == start.data else saved.model_copy(update={"data": start.data, "rows": 0})
    return TrainContext(
        stage=context.stage,
        seed=context.settings["seed"],
        parent=context.model,
        data=data or Prepared(*places),
        renderer=Renderer(context.model),
        scratch=context.work.scratch,
        progress=context.progress,
        must_pause=context.must_pause,
        warn=context.warn,
        inputs=context.inputs,
        keep=KeptCheckpoints(**context.settings.get("keep", {})),
        fork=fork,
        start=start,
        adapter=context.adapter,
    )


def _train(context: Context) -> Result:
    with ExitStack() as closing:
        training = open_train_context(context)
        if context.spec and is_first_rank():
            step = context.spec.step
            trackers = tracking(context.stage, context.run.folder / step.stage, step.key[:16], context.warn)
            training = replace(training, report=closing.enter_context(trackers))
        if not training.stage.rollouts:
            learner, how = _open_learner(context, training)
            return Trainer(learner.algorithm, learner).fit(context.out) | how
        stage = cast(Grpo, training.stage)
        if is_first_rank():
            scorer = closing.enter_context(scorer_with_judges(context, stage.rewards))
        else:
            scorer = open_scorer(context, stage.rewards)
        scorer = RanksScorer(scorer) if mesh().size > 1 else scorer
        scorer.connect()  # A judge that cannot be reached should fail before the model loads, which takes long.
        barrier()  # vLLM's own process groups would not wait as long as a served judge may take to start.
        training = replace(training, scorer=scorer)
        if stage.tools:
            toolbox = open_toolbox(context, stage.tools, stage.rewards, training.renderer)
            limit = stage.length_limit(context_length(context.model))
            runner = EpisodeRunner(toolbox, training.renderer, stage.max_turns, limit, stage.thinking)
            training = replace(training, episode_runner=runner)
        engine = choose_engine(stage)
        return (_on_verl if stage.on_verl else _without_ray)(context, training, stage, engine) | {"engine": engine}


def _open_learner(context: Context, training: TrainContext, reserved: float = 0) -> tuple[TorchLearner, Result]:
    """Load the stage's models. Return the learner, and what the manifest says of how it runs."""
    forward, how = open_runner(context, context.model, training.stage, reserved)
    training = replace(training, frozen_models=open_frozen_models(context, forward))
    return TorchLearner(forward, algorithm_for(training)), how


def _place_devices(context: Context, stage: Stage) -> DevicePlacement:
    return place_devices(ModelDims.of(read_config(context.model)), stage, job_devices(context, stage))


def _without_ray(context: Context, training: TrainContext, stage: Grpo, engine: str) -> Result:
    """Run the loop on every rank, each with a shard of the learner and a whole model to sample with."""
    placement, vllm = _place_devices(context, stage), None
    if engine == "vllm":  # It starts before the learner, since it measures the device as it takes its share.
        options = {"gpu_memory_utilization": placement.share or 0.4, "max_num_seqs": placement.sequences}
        length = stage.length_limit(context_length(context.model))
        vllm = Vllm(context.model, length, bool(stage.sampling_params), seed=training.seed, **options)
    learner, how = _open_learner(context, training, placement.learners.reserved)
    if vllm:
        sampler: RolloutEngine = VllmEngine(learner.forward, vllm)
    else:
        copy = open_model(context, context.model)[0] if mesh().size > 1 and not stage.quantize else None
        limits = placement.tokens, placement.sequences, stage.samples_by_group
        sampler = TransformersEngine(learner.forward, copy, *limits)
    return Trainer(learner.algorithm, learner, sampler).fit(context.out) | how


def _on_verl(context: Context, training: TrainContext, stage: Grpo, engine: str) -> Result:
    """Run the loop in this process, while Ray's workers hold the devices."""
    algorithm, placement = algorithm_for(training), _place_devices(context, stage)
    token = context.work.folder / "ray-token"
    if stage.megatron and type(algorithm).loss is not GrpoAlgorithm.loss:
        raise InputError(f"verl.megatron computes GRPO's loss only, and a `{stage.kind}` stage has its own.")
    learners, nodes = placement.learners, placement.learners.nodes
    on_each = learners.count // nodes + placement.samplers
    print(f"{learners.count} devices learn, {placement.samplers * nodes} only sample, with {engine}.", flush=True)
    context.work.delete_notes("failure-*")
    with (
        cluster.head(token, on_each, nodes) as address,
        helper_on_other_nodes(context.spec, cluster.join, address=address, token=str(token), devices=on_each),
    ):
        from posttrain.train.verl.config import verl_config
        from posttrain.train.verl.driver import start_workers
        from posttrain.train.verl.sessions import on_all_nodes

        cluster.await_nodes(nodes, lambda: any(context.work.folder.glob("failure-*")))
        config = verl_config(stage, context.model, placement, engine, training.seed)
        learner, servers = start_workers(config, partial(_open_in_worker, context, learners.reserved), training)
        context.warnings += [warning for warning in learner.facts.pop("warnings") if warning not in context.warnings]
        if runner := training.episode_runner:
            algorithm = algorithm_for(
                replace(training, episode_runner=replace(runner, open_sessions=on_all_nodes(runner.toolbox)))
            )
        result = Trainer(algorithm, learner, servers).fit(context.out)
    return result | dict(learner.facts) | {"devices": on_each * nodes, "learners": learners.count}


def _open_in_worker(context: Context, reserved: float, engine: Any) -> tuple[Any, Result]:
    """Make the learner of one of veRL's workers."""
    training = open_train_context(context)
    if training.stage.megatron:
        from posttrain.train.megatron.learner import MegatronLearner

        megatron = MegatronLearner(training)
        return megatron, megatron.facts
    learner, how = _open_learner(context, training, reserved)
    return learner, how | {"warnings": context.warnings}


def compute_reference(context: Context) -> Result:
    return run_sharded(_compute_reference, context, context.stage.resources.devices)


def _compute_reference(context: Context) -> Result:
    training = open_train_context(context)
    # The model is loaded as training loads it, so that the first margins are zero, apart from rounding.
    forward, how = open_runner(context, context.model, context.stage)
    forward.model = with_adapter(forward.model, context.adapter)
    shard(forward.model.eval(), forward.layout)
    algorithm = algorithm_for(training)
    assert isinstance(algorithm, PairAlgorithm)
    return {"pairs": write_reference(forward, algorithm, context.out), "kernels": how["kernels"]}


def make_tiny_base(context: Context) -> Result:
    """Make a model with random weights, and pretrain it briefly."""
    steps, seed = context.settings["steps"], context.settings["seed"]
    untrained = context.work.scratch / "model"
    write_random_base(untrained, toy.vocabulary(), seed, [toy.TOOLS[context.settings.get("tool", "calculator")]])
    model = load_model(untrained, training=True)
    (context.out / "metrics.jsonl").touch()
    for step, loss in enumerate(pretrain(model, Renderer(untrained), steps, seed), 1):
        metrics.append(context.out / "metrics.jsonl", {"step": step, "loss": loss})
        context.progress(step, steps, f"loss {loss:.3f}")
    save_like(untrained, model.state_dict(), model.base_model_prefix, context.out / "model")
    return {"parameters": model.num_parameters()}
