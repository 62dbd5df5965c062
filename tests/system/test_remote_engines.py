"""Engines on a job's other node. They listen on every address, so these tests need the cluster's own network."""

import subprocess
import sys

import psutil
import pytest

from posttrain.inference.rollout import Sampling
from posttrain.steps.models import open_inference
from posttrain.store.spec import Allocation, Spec, Step
from posttrain.utils.errors import StepError
from posttrain.worker.context import Context
from posttrain.worker.nodes import release_nodes

SECOND_NODE = """
import json, sys
from posttrain.store.spec import read_spec
from posttrain.worker.nodes import serve_first_node
serve_first_node(read_spec(json.loads(sys.argv[1])), 1)
"""
PROMPTS = [list(range(5, 5 + length)) for length in range(3, 9)]


def test_a_step_opens_its_engines_twice_and_notices_one_that_dies(base, tmp_path):
    (tmp_path / "store/given").mkdir(parents=True)
    (tmp_path / "store/given/model").symlink_to(base)
    settings = {"resources": {}, "engine": "transformers", "batch_tokens": 64}
    step = Step(
        name="a.eval", stage="a", kind="eval", revision=1, key="k", settings=settings, inputs={"model": "given"}
    )
    alone = Spec(step=step, workdir=str(tmp_path), run="run")
    allocation = Allocation(nodes=2, gpus=0, numa_binding=None, stop_file="none", meeting=str(tmp_path / "meeting"))
    spec = alone.model_copy(update={"allocation": allocation})

    def replies(engine):
        return [each.ids for each in engine.sample(PROMPTS, Sampling([1], 4, 0), lambda: None)]

    with open_inference(Context.of(alone)) as (engine, _):
        wanted = replies(engine)
    with subprocess.Popen([sys.executable, "-c", SECOND_NODE, spec.model_dump_json()]) as node:
        try:
            with open_inference(Context.of(spec)) as (engine, how):
                assert how["devices"] == 2 and replies(engine) == wanted
            with pytest.raises(StepError, match="another node"), open_inference(Context.of(spec)) as (engine, _):
                assert replies(engine) == wanted
                psutil.Process(node.pid).children(recursive=True)[-1].kill()
                replies(engine)
        finally:
            release_nodes(spec)
    assert node.returncode == 0
