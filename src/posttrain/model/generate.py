"""Generating replies to token ids."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteria

from posttrain.model.hooks import why_not_packed
from posttrain.model.load import Model, mixed_precision


def cut_at_stop(ids: list[int], stop_ids: list[int]) -> list[int]:
    """Up to and including the first stop token."""
    return next((ids[: index + 1] for index, id in enumerate(ids) if id in stop_ids), ids)


class _Until(StoppingCriteria):
    def __init__(self, start: int, finished: Callable[[list[int]], bool]) -> None:
        self.start, self.finished = start, finished

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        done = [self.finished(row) for row in input_ids[:, self.start :].tolist()]
        return torch.tensor(done, device=input_ids.device)


def _shared_prefill(model: Model, prompts: list[list[int]], ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    """A cache of all but each prompt's last token, in which a prompt that occurs several times was computed once."""
    first: dict[tuple[int, ...], int] = {}
    origins = [first.setdefault(tuple(prompt), index) for index, prompt in enumerate(prompts)]
    if len(first) == len(prompts) or min(map(len, prompts)) < 2 or why_not_packed(model):
        return {}
    distinct = list(first.values())
    ids, mask = ids[distinct, :-1], mask[distinct, :-1]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache = model.get_decoder()(ids, attention_mask=mask, position_ids=positions, use_cache=True).past_key_values
    cache.reorder_cache(torch.tensor([distinct.index(origin) for origin in origins], device=ids.device))
    return {"past_key_values": cache}


@torch.no_grad()
def generate(
    model: Model,
    prompts: list[list[int]],
    stop_ids: list[int],
    max_new_tokens: int,
    temperature: float = 0,
    finished: Callable[[list[int]], bool] | None = None,
    **sampling: Any,
) -> list[list[int]]:
    """One batch of replies, each with its stop token if it reached one. `finished` may end a reply sooner."""

    def left_padded(rows: list[list[int]]) -> torch.Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_side="left").to(model.device)

    ids, mask = left_padded(prompts), left_padded([[1] * len(prompt) for prompt in prompts])
    sampling = (
        {"do_sample": True, "temperature": temperature, "top_k": 0} | sampling if temperature else {"do_sample": False}
    )
    config = GenerationConfig(
        max_new_tokens=max_new_tokens, eos_token_id=stop_ids, pad_token_id=stop_ids[0], use_cache=True, **sampling
    )
    with mixed_precision():
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            **_shared_prefill(model, prompts, ids, mask),
            generation_config=config,
            stopping_criteria=[_Until(ids.shape[1], finished)] if finished else None,
        )
    return [cut_at_stop(row, stop_ids) for row in output[:, ids.shape[1] :].tolist()]
