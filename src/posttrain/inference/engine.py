"""An inference engine samples and scores replies with one copy of a model. A pool runs one in a process per device."""

import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol

import torch

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.distributed.mesh import device
from posttrain.distributed.visible import env_with_devices, visible_devices
from posttrain.inference.calibration import calibrated_losses
from posttrain.inference.generate import answer_questions, sample_in_batches
from posttrain.inference.replies import Finished
from posttrain.inference.rollout import Likelihood, Questions, Rollout, Sampling, Tick
from posttrain.inference.vllm import Vllm
from posttrain.model.forward import ModelRunner, check_forward
from posttrain.model.kernels.selection import choose_kernels
from posttrain.model.load import Model, load_model
from posttrain.sizing.dims import PLAIN_LOAD, LoadOptions, context_length
from posttrain.sizing.layout import Layout
from posttrain.utils.errors import InputError, StepError, as_failure, crash_error
from posttrain.utils.processes import PipeWorker, cores, die_with_parent

# Scoring a prompt takes fp32 logits for each of its tokens, which vLLM leaves no room for by itself.
VLLM_OPTIONS: dict[str, Any] = {"gpu_memory_utilization": 0.75, "max_num_batched_tokens": 4096, "max_num_seqs": 128}
WATCH_SECONDS = 5


class InferenceEngine(Protocol):
    def sample(self, prompts: list[list[int]], sampling: Sampling, tick: Tick) -> list[Rollout]: ...

    def score(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[Likelihood]]:
        """Score each sequence. Those of a group share a prefix."""

    def ask(self, documents: list[Questions], sampling: Sampling, tick: Tick) -> list[list[Rollout]]:
        """Reply to each document's questions."""

    def calibrated_losses(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[float]]:
        """Return each sequence's mean loss, at the temperature that suits the first of its group best."""


@dataclass(frozen=True)
class TransformersInference:
    model: Model
    renderer: Renderer
    batch_tokens: int

    def sample(self, prompts: list[list[int]], sampling: Sampling, tick: Tick) -> list[Rollout]:
        return sample_in_batches(self.model, prompts, sampling, self.batch_tokens, tick, self._finished(sampling))

    def ask(self, documents: list[Questions], sampling: Sampling, tick: Tick) -> list[list[Rollout]]:
        return answer_questions(self.model, documents, sampling, self.batch_tokens, tick, self._finished(sampling))

    def _finished(self, sampling: Sampling) -> Finished:
        def finished(ids: list[int]) -> bool:
            tail = self.renderer.encoder.decode(ids[-32:])
            return any(stop in tail for stop in sampling.until)

        return finished if sampling.until else None

    def calibrated_losses(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[float]]:
        found = []
        for group in groups:
            found.append(calibrated_losses(self.model, group))
            tick()
        return found

    @torch.no_grad()
    def score(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[Likelihood]]:
        forward = ModelRunner(self.model.eval(), Layout(self.batch_tokens))
        trees = [tree for group in groups for tree in forward.trees(group)]
        found: dict[int, list[Likelihood]] = {}
        for places, _weight in forward.micro_batches(trees):
            logps, _, likeliest, *_ = forward.score([trees[place] for place in places])
            counts = [count for place in places for count in trees[place].counts]
            parts = zip(logps.split(counts), likeliest.split(counts), strict=True)
            for place in places:
                own = islice(parts, len(trees[place].counts))
                found[place] = [(part.sum().item(), bool(greedy.all())) for part, greedy in own]
            tick()
        ordered = chain.from_iterable(found[place] for place in range(len(trees)))
        return [list(islice(ordered, len(group))) for group in groups]


def open_engine(
    folder: Path, engine: str, batch_tokens: int, seed: int, loading: LoadOptions = PLAIN_LOAD, width: int = 1
) -> tuple[InferenceEngine, dict[str, str], list[str]]:
    """Return the engine, each kernel's library, and warnings. `width` is vLLM's tensor-parallel size."""
    if engine == "vllm":
        if (context := context_length(folder)) is None:
            raise InputError("vLLM needs a model whose config states its context. Set eval.engine to transformers.")
        parallel = {"tensor_parallel_size": width, "distributed_executor_backend": "mp"} if width > 1 else {}
        options: dict[str, Any] = VLLM_OPTIONS | parallel
        return Vllm(folder, context, seed=seed, **options), {}, []
    model = load_model(folder, loading=loading)
    kernels, faults = choose_kernels(model, device())
    check_forward(model)
    torch.manual_seed(seed)
    return TransformersInference(model, Renderer(folder), batch_tokens), kernels, faults


def _partition(keys: list[tuple[int, ...]], count: int) -> list[list[int]]:
    """Return the indices for each of `count` devices, with about as many tokens each. Equal prompts stay together."""
    by_key = defaultdict(list)
    for index, key in enumerate(keys):
        by_key[key].append(index)
    by_length = sorted(by_key, key=len, reverse=True)
    return [[index for key in by_length[first::count] for index in by_key[key]] for first in range(count)]


def start_workers(serve: Callable[[Connection], None], devices: list[str | None]) -> Iterator[PipeWorker]:
    """A device of None is a share of the CPU. GPUs whose names are joined by commas share one worker."""
    for name in devices:
        env = {"OMP_NUM_THREADS": str(max(1, cores() // len(devices)))}
        env |= env_with_devices(os.environ, [] if name is None else name.split(","))
        yield PipeWorker(serve, env=env, preexec_fn=die_with_parent)


def gpu_groups(count: int, width: int) -> list[str | None]:
    """Divide the first `count` of this node's GPUs between engines of `width` GPUs each."""
    names = visible_devices(os.environ, torch.cuda.device_count())[:count]
    return [",".join(names[start : start + width]) for start in range(0, len(names) - width + 1, width)]


class EnginePool:
    def __init__(
        self, devices: list[str | None], remote: Sequence[Connection] = (), watch: Tick = lambda: None
    ) -> None:
        """Start an engine on each of this node's devices. Those on other nodes have connected already.

        `watch` is called while the pool waits, and raises an error if that is in vain.
        """
        self.watch = watch
        self.workers: dict[Connection, PipeWorker | None] = {}
        self.workers |= {worker.connection: worker for worker in start_workers(serve_engine, devices)}
        self.workers |= dict.fromkeys(remote)

    def open(
        self, folder: Path, engine: str, batch_tokens: int, seed: int, tick: Tick, *more: Any
    ) -> tuple[dict[str, str], list[str]]:
        """Open every engine, and return the first one's kernels and warnings."""
        requests = [(folder, engine, batch_tokens, seed + place, *more) for place in range(len(self.workers))]
        kernels, warnings = self._call("open", requests, tick)[0]
        return kernels, warnings

    def sample(self, prompts: list[list[int]], sampling: Sampling, tick: Tick) -> list[Rollout]:
        return self._scatter("sample", prompts, list(map(tuple, prompts)), tick, sampling)

    def score(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[Likelihood]]:
        return self._scatter("score", groups, [tuple(group[0].ids) for group in groups], tick)

    def ask(self, documents: list[Questions], sampling: Sampling, tick: Tick) -> list[list[Rollout]]:
        return self._scatter("ask", documents, [tuple(each.document) for each in documents], tick, sampling)

    def calibrated_losses(self, groups: list[list[TokenSequence]], tick: Tick) -> list[list[float]]:
        return self._scatter("calibrated_losses", groups, [tuple(group[-1].ids) for group in groups], tick)

    def close(self) -> None:
        for connection, worker in self.workers.items():
            (worker or connection).close()

    def _scatter(
        self, action: str, items: list[Any], keys: list[tuple[int, ...]], tick: Tick, *sampling: Sampling
    ) -> list[Any]:
        shares = list(filter(None, _partition(keys, len(self.workers))))
        requests = [([items[index] for index in own], *(each.for_prompts(own) for each in sampling)) for own in shares]
        answers = self._call(action, requests, tick)
        found = {index: one for pair in zip(shares, answers, strict=True) for index, one in zip(*pair, strict=True)}
        return [found[index] for index in range(len(items))]

    def _call(self, action: str, requests: list[Any], tick: Tick) -> list[Any]:
        asked, answers = list(self.workers)[: len(requests)], dict[Any, Any]()
        for connection, request in zip(asked, requests, strict=True):
            with suppress(ConnectionError):  # Its end is reported below.
                connection.send((action, request))
        while waiting := [connection for connection in asked if connection not in answers]:
            while not (ready := wait(waiting, WATCH_SECONDS)):
                self.watch()
            for connection in (connection for connection in waiting if connection in ready):
                if (message := self._receive(connection)) is not None:
                    answers[connection] = message
            tick()
        return [answers[connection] for connection in asked]

    def _receive(self, connection: Connection) -> Any:
        """Return an engine's answer, or None for a heartbeat."""
        try:
            message = connection.recv()
        except (EOFError, ConnectionError):
            worker = self.workers[connection]
            cause = crash_error(worker.process.wait()) if worker else "It ran on another node, whose job log says more."
            raise StepError(f"A copy of the model died. {cause}") from None
        if isinstance(message, Exception):
            raise message
        return message


def serve_engine(connection: Connection) -> None:
    try:
        engine, *facts = open_engine(*connection.recv()[1])
        connection.send(facts)
        while True:
            action, request = connection.recv()
            connection.send(getattr(engine, action)(*request, lambda: connection.send(None)))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        traceback.print_exc()
        connection.send(as_failure(error))
