"""veRL's rollout servers, asked from a thread of their own so that learning can go on meanwhile."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any
from uuid import uuid4

from posttrain.model.rollout import Rollout, Sampling
from posttrain.rewards.base import described


class Servers:
    def __init__(self, client: Any, manager: Any, engine: str) -> None:
        self.client, self.manager, self.engine, self.finished = client, manager, engine, 0
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def sync(self, version: int) -> None:
        """veRL clears vLLM's prefix cache after the weights, and only then stamps the version."""
        self.manager.update_weights(version)

    def start(self, prompts: list[list[int]], sampling: Sampling) -> Future[list[Rollout]]:
        return asyncio.run_coroutine_threadsafe(self._all(prompts, sampling), self.loop)

    async def _all(self, prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
        options = sampling.for_vllm() | {"logprobs": True} if self.engine == "vllm" else asdict(sampling)
        # Requests of one name go to one server, which then computes their prompt once.
        names = {tuple(prompt): uuid4().hex for prompt in prompts}
        return await asyncio.gather(*(self._one(names[tuple(prompt)], prompt, options) for prompt in prompts))

    async def _one(self, name: str, prompt: list[int], options: dict[str, Any]) -> Rollout:
        try:
            output = await self.client.generate(name, prompt_ids=prompt, sampling_params=options)
        except Exception as error:
            return Rollout([], [], f"of {described(getattr(error, 'cause', None) or error)}")
        finally:
            self.finished += 1
        failure = None if output.stop_reason == "completed" else f"it was {output.stop_reason}"
        return Rollout(output.token_ids, output.log_probs or [], failure, output.extra_fields.get("global_steps"))
