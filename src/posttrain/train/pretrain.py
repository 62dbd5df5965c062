"""The brief pretraining that turns the random tiny model into a base."""

import random
from collections.abc import Iterator

import torch
from transformers import get_wsd_schedule

from posttrain.chat.render import Renderer, Sequence
from posttrain.data import toy
from posttrain.model.forward import Forward
from posttrain.model.load import Model
from posttrain.train.sft import sft_parts

BATCH_SIZE = 16
RATE = 1e-3


def pretrain(model: Model, renderer: Renderer, steps: int, seed: int) -> Iterator[float]:
    """Yields each step's loss. The documents are plain text, and end in the end-of-text token."""
    rng = random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.98), fused=True)
    schedule = get_wsd_schedule(optimizer, steps // 20, steps // 4, num_training_steps=steps, decay_type="linear")
    forward = Forward(model.train())
    for _ in range(steps):
        batch = [
            Sequence.of(renderer.plain(question), [*renderer.plain(answer), renderer.tokenizer.eos_token_id])
            for question, answer in (toy.pretraining_item(rng) for _ in range(BATCH_SIZE))
        ]
        loss = torch.stack(
            [torch.as_tensor(part["loss"]) for part in sft_parts(forward, [[each] for each in batch])]
        ).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()
