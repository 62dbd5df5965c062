"""Count the tokens that GRPO samples until it reaches fixed rewards, with and without refilling and retiring.

    python benchmarks/refill.py work/runs/tiny/dpo/model

The model is the demo's after DPO. It mostly answers `Biggest digit in ...` wrongly, and can do its other tasks. One
prompt in 16 is of that kind, so most groups have equal rewards. The reward is the mean over all training prompts,
retired ones included, computed exactly as the probability of the right reply. Each way is tried at the same rates.
"""

import argparse
import math
import random
import statistics
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import torch

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data import toy
from posttrain.data.examples import Prepared, tokenise, write_examples, write_split
from posttrain.data.normalise import normalise
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.model.packing import PrefixTree
from posttrain.recipe.stages import Grpo
from posttrain.rewards.scorer import Scorer
from posttrain.train.algorithms import algorithm_for
from posttrain.train.context import TrainContext
from posttrain.train.engines import TransformersEngine
from posttrain.train.learner import TorchLearner
from posttrain.train.trainer import Trainer

TASKS = ["biggest", *9 * ["copy"], *3 * ["last", "final"]]
PROMPTS, MAX_TOKENS, TOKENS_BETWEEN_CHECKS = 256, 60_000, 1000
STAGE = {"kind": "grpo", "data": [{"path": "unused"}], "rewards": ["math"], "batch_size": 8, "max_new_tokens": 8}
STAGE |= {"steps": 10_000, "warmup": 0, "gradient_checkpointing": False}
TARGETS = (0.94, 0.95, 0.96, 0.97)
WAYS = {"plain": {}, "refill and retire": {"refill": 2, "retire_at": 0.875}}


def rows(seed: int) -> list[dict[str, Any]]:
    rng, tasks = random.Random(seed), (toy.TASKS[TASKS[place % len(TASKS)]] for place in range(PROMPTS))
    asked = ((form, solve, toy.draw_number(rng, False, rng.randint(4, 5))) for form, solve in tasks)
    return [normalise({"question": form.format(n), "answer": solve(n)}, "prompts") for form, solve, n in asked]


@torch.no_grad()
def expected_reward(forward: ModelRunner, right_replies: list[TokenSequence]) -> float:
    trees = [PrefixTree([each]) for each in right_replies]
    logps = forward.score(trees).logps.split([len(tree.targets) for tree in trees])
    return statistics.fmean(own.sum().exp().item() for own in logps)


def tokens_needed(model: Path, settings: dict[str, Any], seed: int, folder: Path) -> list[float]:
    """Return the tokens after which each of the targets was first reached."""
    renderer, stage = Renderer(model), Grpo.model_validate(STAGE | settings)
    prompts = [row | {"rewards": ["math"]} for row in rows(seed)]
    write_examples(folder, [tokenise(row, renderer, None).compact() for row in prompts])
    write_split(folder, list(range(PROMPTS)), [])
    data, forward = Prepared(folder, folder / "examples.arrow"), ModelRunner(load_model(model, training=True))
    algorithm = algorithm_for(TrainContext(stage, seed, model, data, renderer, folder, scorer=Scorer(stage.rewards)))
    trainer = Trainer(algorithm, TorchLearner(forward, algorithm), TransformersEngine(forward))
    right = [
        TokenSequence.of(renderer.prompt(row["prompt"]), [*renderer.plain(row["answer"]), renderer.stop_ids[0]])
        for row in prompts
    ]
    curve, tokens, varied = [(0.0, expected_reward(forward, right))], 0.0, []
    while curve[-1][1] < TARGETS[-1] and tokens < MAX_TOKENS:
        line = trainer.update()[0]
        trainer.done, tokens = trainer.done + 1, tokens + line["sampled_tokens"]
        varied.append(line["varied_groups"])
        if tokens >= curve[-1][0] + TOKENS_BETWEEN_CHECKS:
            curve.append((tokens, expected_reward(forward, right)))
    needed = [next((tokens for tokens, reward in curve if reward >= target), math.inf) for target in TARGETS]
    equal = 1 - statistics.fmean(varied)
    print(f"  seed {seed}: {needed} from a reward of {curve[0][1]:.3f}, with {equal:.0%} equal groups", flush=True)
    return needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda text: Path(text).resolve())
    parser.add_argument("--rates", type=float, nargs="+", default=[2.5e-5, 5e-5, 1e-4])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for rate, (name, settings) in product(options.rates, WAYS.items()):
        counts = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                counts.append(tokens_needed(options.model, settings | {"learning_rate": rate}, seed, Path(folder)))
        medians = map(statistics.median, zip(*counts, strict=True))
        shown = ", ".join(f"{tokens:,.0f} to {target}" for tokens, target in zip(medians, TARGETS, strict=True))
        print(f"{name} at {rate:g}, median tokens: {shown}", flush=True)


if __name__ == "__main__":
    main()
