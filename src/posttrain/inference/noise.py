"""This module gives each reply the random numbers with which its tokens are drawn.

Replies with consecutive places form blocks. A block's generator draws for the whole block at every token, and a batch
draws every block of which it has a reply. So a reply's numbers depend neither on its batch nor on its rank.
"""

from bisect import bisect_right
from itertools import accumulate

import torch
from torch import Tensor

from posttrain.inference.rollout import Sampling, Seeds

# A block holds at most this many replies, and skipping to it draws at most this many numbers. Both decide the replies.
BLOCK_REPLIES, MAX_SKIPPED = 256, 2**21


class Noise:
    """Replies without seeds form one block, which goes on with torch's own generator."""

    def __init__(self, sampling: Sampling, replies: int, width: int, device: torch.device) -> None:
        self.width, self.device, self.steps = width, device, sampling.max_new_tokens
        seeds, most = sampling.seeds, BLOCK_REPLIES
        runs = (seeds.runs or replies * (1,)) if seeds else ()
        self.sizes = [min(most, run - at) for run in runs for at in range(0, run, most)] or [replies]
        self.starts = list(accumulate(self.sizes, initial=0))
        places = seeds.places if seeds and seeds.runs else range(replies)
        self.blocks = [bisect_right(self.starts, place) - 1 for place in places]
        self.within = [place - self.starts[block] for place, block in zip(places, self.blocks, strict=True)]
        self.generators = self._seeded_generators(seeds) if seeds else {0: None}
        self.select(list(range(replies)))

    def _seeded_generators(self, seeds: Seeds) -> dict[int, torch.Generator | None]:
        """Seed the blocks. The first ones follow each other in the seed's own stream, while skipping to them is cheap.

        A small batch thus gets the numbers of `torch.multinomial` on one run after another, which the recorded losses
        hold. The last of those blocks draws from torch's own generator, from which dropout goes on.
        """
        if not seeds.runs:
            own = (seeds.derived(f"reply {place}") for place in seeds.places)
            return {block: torch.Generator(self.device).manual_seed(seed) for block, seed in enumerate(own)}
        blocks = sorted(set(self.blocks))
        first = [block for block in blocks if self.starts[block] * self.width * self.steps <= MAX_SKIPPED]
        generators: dict[int, torch.Generator | None] = {}
        for block in blocks:
            seed = seeds.seed if block in first else seeds.derived(f"block {block}")
            if first and block == first[-1]:
                torch.manual_seed(seed)
                generators[block] = None
            else:
                generators[block] = torch.Generator(self.device).manual_seed(seed)
            for size in self.sizes[:block] if block in first else []:
                for _ in range(self.steps):
                    self._exponential(size, generators[block])
        return generators

    def select(self, replies: list[int]) -> None:
        """Draw for these replies from now on."""
        self.drawn = sorted({self.blocks[reply] for reply in replies})
        starts = dict(zip(self.drawn, accumulate((self.sizes[block] for block in self.drawn), initial=0), strict=False))
        rows = [starts[self.blocks[reply]] + self.within[reply] for reply in replies]
        self.rows = torch.tensor(rows, device=self.device)

    def draw(self) -> Tensor:
        """Return exponentially distributed numbers, of the shape [replies, width]."""
        numbers = [self._exponential(self.sizes[block], self.generators[block]) for block in self.drawn]
        return (numbers[0] if len(numbers) == 1 else torch.cat(numbers)).index_select(0, self.rows)

    def _exponential(self, rows: int, generator: torch.Generator | None) -> Tensor:
        return torch.empty(rows, self.width, dtype=torch.float32, device=self.device).exponential_(generator=generator)
