"""The trainer reaches veRL through the learner and rollout engine here, which are proxies for Ray's workers.

veRL starts the workers and servers, and syncs the weights. Each worker holds our learner, since veRL's own FSDP engine
lets packed Qwen3.5 samples leak into each other, and holds every logit when they are padded. The loop is ours too,
since veRL's saves only at fixed intervals, scores replies singly, and replaces failed groups in silence.
"""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.base.decorator import Dispatch, register
from verl.trainer.ppo.v1 import PPOTrainer, register_trainer
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import BaseEngine, EngineRegistry
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

from posttrain.distributed.mesh import COLLECTIVE_TIMEOUT, mesh
from posttrain.distributed.uneven import Progress
from posttrain.inference.rollout import Rollout, Sampling, Tick
from posttrain.rewards.base import describe_error
from posttrain.sizing.dims import ModelDims, read_config
from posttrain.train.context import TrainContext
from posttrain.train.learner import NotFiniteError, TorchLearner, UpdateResult
from posttrain.train.metrics import Metrics
from posttrain.train.rollouts import RolloutEngine
from posttrain.train.speed import SpeedMeter, peak_flops
from posttrain.train.verl.config import TRAINER
from posttrain.utils.errors import as_failure

LearnerFactory = Callable[[Any], tuple[Any, dict[str, Any]]]
"""A factory takes the worker's engine, and returns the learner and what the manifest should say of it."""


@EngineRegistry.register("language_model", "fsdp2", ["cuda", "cpu"], vendor="posttrain")
class LearnerEngine(BaseEngine):
    is_param_offload_enabled = is_optimizer_offload_enabled = False
    learner: TorchLearner

    def __init__(self, **configs: Any) -> None:
        """Ignore veRL's settings, since the stage has its own."""

    def initialize(self) -> None:
        """Load nothing yet. The model loads once the samplers have measured the device and taken their share."""

    def get_data_parallel_rank(self) -> int:
        return mesh().rank

    def is_mp_src_rank_with_outputs(self) -> bool:
        return True

    def get_per_tensor_param(self, **_: Any) -> tuple[Any, None]:
        return self.learner.weights(), None


class LearnerWorker(ActorRolloutRefWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # veRL's own process group would name gloo twice on a CPU, and time out on the first rank's long writes.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def open_learner(self, make_learner: LearnerFactory) -> tuple[dict[str, Any], float]:
        self.actor.engine.learner, facts = make_learner(self.actor.engine)
        return facts, peak_flops()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def learn(self, batch: Any, done: int) -> Any:
        engine, context = self.actor.engine, self.actor.engine.learner.context
        torch.manual_seed(context.seed_at(done + 1, engine.get_data_parallel_rank()))
        return engine.learner.update(batch, done, partial(context.progress, done, len(context.batches), "learning"))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def call_learner(self, method: str, *arguments: Any) -> Any:
        return getattr(self.actor.engine.learner, method)(*arguments)


@register_trainer(TRAINER)
class VerlWorkers(PPOTrainer):
    """This uses only the part of veRL's trainer that starts workers and rollout servers."""

    def __init__(self, config: Any) -> None:
        self._enable_hybrid_replicas = not config.actor_rollout_ref.rollout.nnodes
        super().__init__(config)

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self.role_worker_mapping: dict[Any, Any] = dict.fromkeys(self.role_worker_mapping, ray.remote(LearnerWorker))

    def _not_used(self) -> None:
        """These methods serve veRL's own loop."""

    _init_tokenizer = _init_dataloader = _init_dump_executor = _build_replay_buffer = _load_checkpoint = _not_used
    on_step_end = on_sample_end = _not_used


class ServerEngine(RolloutEngine):
    """This engine samples on veRL's rollout servers, so that learning can go on meanwhile."""

    remote = True

    def __init__(self, workers: VerlWorkers) -> None:
        rollout = workers.config.actor_rollout_ref.rollout
        # Ray ends an actor once nothing refers to it, so the servers are kept here.
        self.name, self.servers, self.manager = rollout.name, workers.llm_server_manager, workers.checkpoint_manager
        if rollout.nnodes:
            self.servers = LLMServerManager.create(config=workers.config)
            transfer = omega_conf_to_dataclass(rollout.checkpoint_engine)
            self.manager = CheckpointEngineManager(transfer, workers.actor_rollout_wg, self.servers.get_replicas())
        self.client, self.loop = self.servers.get_client(), asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def sync(self, version: int) -> None:
        """Send the weights. veRL then clears vLLM's prefix cache, and only after that stamps the version."""
        self.manager.update_weights(version)

    def generate(self, prompts: list[list[int]], sampling: Sampling, progress: Progress) -> list[Rollout]:
        return asyncio.run_coroutine_threadsafe(self._generate_all(prompts, sampling), self.loop).result()

    async def _generate_all(self, prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
        options = (
            sampling.for_vllm() | {"logprobs": True} if self.name == "vllm" else asdict(replace(sampling, route=None))
        )
        # Requests of one name go to one server, which then computes their prompt once.
        names = {tuple(prompt): sampling.route or uuid4().hex for prompt in prompts}
        return await asyncio.gather(*(self._request(names[tuple(prompt)], prompt, options) for prompt in prompts))

    async def _request(self, name: str, prompt: list[int], options: dict[str, Any]) -> Rollout:
        try:
            output = await self.client.generate(name, prompt_ids=prompt, sampling_params=options)
        except Exception as error:
            return Rollout([], [], f"of {describe_error(getattr(error, 'cause', None) or error)}")
        finally:
            self.finished += 1
        failure = None if output.stop_reason == "completed" else f"it was {output.stop_reason}"
        return Rollout(output.token_ids, output.log_probs or [], failure, output.extra_fields.get("global_steps"))


class RayLearner:
    """This learner passes each call on to the learners in Ray's workers, which report their own progress."""

    def __init__(self, workers: VerlWorkers, make_learner: LearnerFactory, context: TrainContext) -> None:
        self.workers = workers
        self.facts, peak = self._on_workers("open_learner", make_learner)
        self.speed = SpeedMeter(ModelDims.of(read_config(context.parent)), context.stage.lora is not None, peak)

    def _on_workers(self, method: str, *arguments: Any) -> Any:
        """Call a method of every worker, and return the first one's result."""
        self._workers_idle = False
        try:
            result = getattr(self.workers.actor_rollout_wg, method)(*arguments)[0]
        except RayTaskError as error:
            print(error, flush=True)
            self._workers_idle = isinstance(error.cause, NotFiniteError)  # Every worker raises this one.
            raise as_failure(error.cause) from None
        self._workers_idle = True
        return result

    def update(self, batch: Any, done: int, tick: Tick) -> UpdateResult:
        return UpdateResult(*self._on_workers("learn", batch, done))

    def evaluate(self, batch: Any, tick: Tick) -> Metrics:
        return dict(self._on_workers("call_learner", "evaluate", batch, lambda: None))

    def save(self, done: int, good: bool, files: dict[str, bytes]) -> None:
        self._on_workers("call_learner", "save", done, good, files)

    def finish_save(self) -> None:
        # After one worker's failure, the others may wait for it in a collective, and would never answer.
        if self._workers_idle:
            self._on_workers("call_learner", "finish_save")

    def restore(self, checkpoint: Path) -> None:
        self._on_workers("call_learner", "restore", checkpoint)

    def fork(self, state: Path) -> None:
        self._on_workers("call_learner", "fork", state)

    def write_model(self, out: Path) -> int:
        return int(self._on_workers("call_learner", "write_model", out))

    def read_model(self, folder: Path) -> None:
        self._on_workers("call_learner", "read_model", folder)


def start_workers(config: Any, make_learner: LearnerFactory, context: TrainContext) -> tuple[RayLearner, ServerEngine]:
    """Start the servers before the learners, since vLLM measures its device as it takes its share."""
    heartbeat = partial(context.progress, 0, len(context.batches), "")
    heartbeat()
    workers = VerlWorkers(config)
    workers.init()
    engine = ServerEngine(workers)
    heartbeat()
    return RayLearner(workers, make_learner, context), engine
