"""Time a batch of episodes in real sandboxes against its slowest episode, and time a sandbox's start.

    python benchmarks/sandboxes.py IMAGE.sif

A script stands for the model, and takes a fixed time for each batch of turns. Each call sleeps for a time that is drawn
evenly on a log scale from a tenfold range. The peer is the same batch if every turn waited for its slowest call.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from posttrain.chat.parsing import Reply
from posttrain.chat.render import Renderer
from posttrain.inference.rollout import Rollout, Sampling, Seeds
from posttrain.launch.runtime import Runtime
from posttrain.model.tiny import make_tokenizer
from posttrain.recipe.site import Site
from posttrain.recipe.tools import SandboxTool
from posttrain.steps.sandboxes import provide_image
from posttrain.store.sandboxes import SERVER_VARIABLE, TASK_IMAGES
from posttrain.tools.episodes import Episode, EpisodeRunner, Question
from posttrain.tools.sandbox.formats import read_task
from posttrain.tools.toolbox import Toolbox
from posttrain.utils.files import write_json

COLUMNS = {"files": {"input": "1"}, "test": "[ -e done ]"}
SAMPLING_SECONDS = 0.1
CALL = "<tool_call><function=bash><parameter=command>sleep {:.2f}; touch done</parameter></function></tool_call>"


def start_seconds(toolbox: Toolbox, row: dict[str, Any]) -> tuple[float, float, float]:
    """Time the first call, which starts the sandbox, a later call, and the tests in their own container."""
    with closing(toolbox.open(row, toolbox.begin(row))[0]) as session:
        times = [time.monotonic()]
        for _ in range(2):
            session.call("bash", {"command": "true"})
            times.append(time.monotonic())
        session.reward(Reply.of(""))
        return times[1] - times[0], times[2] - times[1], time.monotonic() - times[2]


def run_batch(toolbox: Toolbox, row: dict[str, Any], sleeps: list[list[float]]) -> float:
    renderer = Renderer(Path(__file__).parent, make_tokenizer([]))
    scripts = [[*map(CALL.format, own), "Done."] for own in sleeps]

    def sample(prompts: list[list[int]], sampling: Sampling) -> list[Rollout]:
        time.sleep(SAMPLING_SECONDS)
        places = sampling.seeds.places if sampling.seeds else ()
        turns = [renderer.encoder.encode(scripts[place % 2**32].pop(0) + renderer.turn_end) for place in places]
        return [Rollout(ids, len(ids) * [0.0]) for ids in turns]

    sampling = Sampling(renderer.stop_ids, 200, 1, seeds=Seeds(0, tuple(range(len(sleeps))), ()))
    runner, started = EpisodeRunner(toolbox, renderer, 100, None, False), time.monotonic()
    episodes = runner.run(len(sleeps) * [Question([1], row)], sampling, sample)
    assert all(isinstance(each, Episode) and each.reply.earned == 1 for each in episodes)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", type=lambda text: str(Path(text).resolve()))
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--calls", type=int, default=12)
    parser.add_argument("--shortest", type=float, default=1, help="The shortest call, in seconds.")
    options = parser.parse_args()
    if SERVER_VARIABLE not in os.environ:
        server = Runtime(Site(name="benchmark", sandboxes={"core_share": 1})).sandbox_server()
        os.execv(server[0], [*server, sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as folder:
        task, image = read_task(COLUMNS), provide_image(read_task(COLUMNS), options.image)[0]
        assert not isinstance(image, str), image
        write_json(Path(folder, TASK_IMAGES), {task.image_key: image.model_dump()})
        toolbox = Toolbox([SandboxTool(kind="sandbox", image=options.image)], {0: Path(folder)})
    row, rng = toolbox.offer({"prompt": []}, COLUMNS), random.Random(0)
    first, later, tests = map(statistics.median, zip(*(start_seconds(toolbox, row) for _ in range(11)), strict=True))
    print(f"A sandbox starts in {first:.3f} s, a later call takes {later:.4f} s, and empty tests take {tests:.3f} s.")
    sleeps = [[options.shortest * 10 ** rng.random() for _ in range(options.calls)] for _ in range(options.episodes)]
    batch, alone = run_batch(toolbox, row, sleeps), run_batch(toolbox, row, [max(sleeps, key=sum)])
    in_step = sum(map(max, zip(*sleeps, strict=True)))
    print(
        f"The batch took {batch:.1f} s, which is {batch / alone:.2f} times its slowest episode alone ({alone:.1f} s)."
    )
    print(f"In step, the calls alone would take {in_step:.1f} s, which is {in_step / alone:.2f} times.")


if __name__ == "__main__":
    main()
