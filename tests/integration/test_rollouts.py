"""GRPO on real ranks over gloo, against one."""

import os
import sys
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from posttrain.chat.parsing import Reply
from posttrain.data import toy
from posttrain.data.examples import Prepared, write_split
from posttrain.distributed.mesh import mesh
from posttrain.distributed.uneven import gather_uneven
from posttrain.inference import replies
from posttrain.inference.vllm import Vllm
from posttrain.inference.weights import current_weights
from posttrain.model.experts import moe_blocks
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.model.precision import computing_in
from posttrain.model.routing import MoeModelRunner
from posttrain.model.save import tensor_specs
from posttrain.model.shard import shard
from posttrain.recipe.stages import Grpo
from posttrain.rewards.base import Group
from posttrain.rewards.kinds.judge import Implementation as JudgeReward
from posttrain.rewards.kinds.math import Implementation as MathReward
from posttrain.rewards.scorer import Scorer
from posttrain.sizing.layout import Layout
from posttrain.tools import episodes
from posttrain.tools.toolbox import Toolbox
from posttrain.train.algorithms import algorithm_for
from posttrain.train.engines import TransformersEngine
from posttrain.train.learner import TorchLearner
from posttrain.train.scoring import RanksScorer
from posttrain.train.trainer import Trainer
from posttrain.utils.errors import PausedError
from posttrain.utils.files import read_json
from posttrain.worker.ranks import LAUNCHER_VARIABLES
from support.families import make_model, write_mixture
from support.files import read_rows, write_rows
from support.judge_cases import server, settings
from support.metrics import TIMINGS
from support.ranks import on_ranks
from support.tensors import same_weights
from support.training import make_job

__all__ = ["server"]  # This is a fixture, which pytest finds by name.

# Three groups leave two ranks with unequal shares, and the one validation prompt leaves a rank with none.
SETTINGS = {"steps": 2, "batch_size": 3, "group_size": 4, "sample_groups": 3, "learning_rate": 0.05}
SETTINGS |= {"trl": {"optim": "sgd"}, "max_grad_norm": 0, "max_new_tokens": 3}
CASES = {
    "lora-kl": ("llama", {"lora": {"rank": 4, "dropout": 0}, "kl": 0.1, "updates": 2}),
    "experts": ("mixture", {}),
    "tools": ("base", {}),
    "refill and lag": (
        "llama",
        {"steps": 3, "refill": 3, "retire_at": 1, "max_lag": 2, "min_best": 1, "group_size": 2},
    ),
}
SCORED = []
FULL_TENSOR = DTensor.full_tensor
# Its calls cannot be parsed, so their results quote them.
ECHO = SimpleNamespace(
    begin=lambda row: {}, open=lambda row, starts: {}, call=partial(Toolbox.call, None), tools=[], providers=[]
)


def with_tools(data, index, read=Prepared.__getitem__):
    example = read(data, index)
    example.row["tools"] = ["echo"]
    return example


def job_for(folder, model, case):
    job = make_job(folder, model, toy.rows("grpo")[:8], "grpo", **SETTINGS | CASES[case][1])
    write_split(folder, list(range(7)), [7])
    job = replace(job, data=Prepared(folder, folder / "examples.arrow"))
    runner = episodes.EpisodeRunner(ECHO, job.renderer, 2, None, False) if case == "tools" else None
    return replace(job, episode_runner=runner)


def trainer_for(job):
    several, model = mesh().size > 1, load_model(job.parent, training=True)
    layout = Layout(expert=mesh().size if moe_blocks(model) else 1)
    forward = MoeModelRunner(model, layout, True, 0) if moe_blocks(model) else ModelRunner(model, layout)
    frozen = {
        name: ModelRunner(load_model(job.parent).requires_grad_(False), layout) for name in job.stage.frozen_models
    }
    scorer = RanksScorer(Scorer(job.stage.graders)) if several else Scorer(job.stage.graders)
    algorithm = algorithm_for(replace(job, frozen_models=frozen, scorer=scorer))
    # Several ranks also sample in other batches, which split the groups.
    engine = TransformersEngine(forward, *((load_model(job.parent), None, 6) if several else ()))
    return Trainer(algorithm, TorchLearner(forward, algorithm), engine)


def generate_until_paused(generate, time_is_up, prompts, sampling, progress):
    def tick():
        while time_is_up.is_set():
            progress.tick()

    return generate(prompts, sampling, SimpleNamespace(tick=tick))


def train_all(jobs, paused=None):
    """Return, for each job, the replies that this rank sampled and scored, and the weights that its copy kept."""
    found = {}
    for case, job in jobs.items():
        trainer, sampled, SCORED[:] = trainer_for(job), [], []
        engine = trainer.algorithm.scheduler.engine
        engine.generate = lambda prompts, *more, own=engine.generate, to=sampled: (
            to.extend(prompts) or own(prompts, *more)
        )
        trainer.fit(job.scratch.parent / "out")
        held = engine.copy is not None and any(not each.is_meta for each in engine.copy.parameters())
        found[case] = {"sampled": len(sampled), "scored": len(SCORED), "held": held}
    if paused:
        # The time is up as the second update begins to sample, and the ranks learn of it between two tokens.
        trainer = trainer_for(replace(paused, must_pause=lambda: sampling.is_set()))
        engine, sampling = trainer.algorithm.scheduler.engine, threading.Event()
        engine.sync = lambda version, own=engine.sync: (version and sampling.set()) or own(version)
        engine.generate = partial(generate_until_paused, engine.generate, sampling)
        with patch.object(replies, "TICK_TOKENS", 1), pytest.raises(PausedError, match="after update 1"):
            trainer.fit(paused.scratch.parent / "out")
        found["resumed_after"] = trainer_for(paused).fit(paused.scratch.parent / "out").get("resumed_after")
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory, base, llama):
    folder = tmp_path_factory.mktemp("rollouts")
    models = {"base": base, "llama": llama, "mixture": write_mixture(folder / "mixture", base, "qwen3_5_moe", True)}
    jobs = {
        ranks: {case: job_for(folder / f"{ranks}/{case}", models[CASES[case][0]], case) for case in CASES}
        for ranks in (1, 2)
    }
    paused = job_for(folder / "paused", base, "tools")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(MathReward, "score", lambda self, reply, row: SCORED.append(1) or len(reply.text) % 2)
        monkeypatch.setattr(MathReward, "scores_empty", True)
        # A random model calls no tool, so a turn is made to count as a call by its length.
        monkeypatch.setattr(episodes, "read_calls", lambda text, tools: [text] * (len(text) % 3))
        for job in (jobs[1]["tools"], jobs[2]["tools"], paused):
            reply = job.renderer.reply
            monkeypatch.setattr(job.renderer, "reply", lambda *asked, own=reply: replace(own(*asked), stopped=True))
        monkeypatch.setattr(Prepared, "__getitem__", with_tools)
        one = train_all(jobs[1])
        two = on_ranks(2, train_all, jobs[2], paused)
    return folder, one, two


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_sample_the_replies_of_one_and_learn_the_same(runs, case):
    one, two = (runs[0] / f"{ranks}/{case}/out" for ranks in (1, 2))
    assert read_rows(two / "rollouts.jsonl") == read_rows(one / "rollouts.jsonl")
    lines, unsteady = read_rows(one / "metrics.jsonl"), dict.fromkeys(TIMINGS, 0)
    for ours, theirs in zip(read_rows(two / "metrics.jsonl"), lines, strict=True):
        assert ours | unsteady == pytest.approx(theirs | unsteady, rel=1e-3, abs=1e-4)
    assert all(line["grad_norm"] > 0.01 for line in lines) and "val_reward" in lines[-1]
    assert case != "tools" or all(line["tool_calls"] > 0.5 for line in lines)


@pytest.mark.parametrize("case", CASES)
def test_the_ranks_divide_sampling_and_scoring_and_keep_no_copy(runs, case):
    _, one, two = runs
    for work in ("sampled", "scored"):
        shares = [each[case][work] for each in two]
        assert sum(shares) == one[case][work] and min(shares) > 0
    assert not any(each[case]["held"] for each in two)


def test_ranks_that_pause_while_they_sample_resume_exactly(runs):
    folder, _, two = runs
    assert two[0]["resumed_after"] == 1
    assert same_weights(folder / "paused/out/model", folder / "2/tools/out/model")


def with_a_slow_rank(folder, pause):
    """The second rank works until the first, which has nothing to do, has shown five times that the job is alive."""
    beats = []

    def heartbeat():
        beats.append(1)
        if mesh().rank == 0 and len(beats) == 5:
            (folder / f"alive-{pause}").touch()

    def tick():
        dist.barrier()
        raise PausedError("Saved.")

    def work(progress):
        while mesh().rank and (pause or not (folder / f"alive-{pause}").exists()):
            progress.tick()
        return mesh().rank

    try:
        return gather_uneven(work, SimpleNamespace(heartbeat=heartbeat, tick=tick), lambda: pause and len(beats) > 5)
    except PausedError:
        return "paused"


def test_a_slow_rank_is_no_hang_and_does_not_delay_a_pause(tmp_path):
    found = on_ranks(2, lambda: [with_a_slow_rank(tmp_path, pause) for pause in (False, True)])
    assert found == 2 * [[[0, 1], "paused"]]


def scored_by_rank(judge):
    """Each reward gives the rank that ran it. The judge's cap is reached on the way."""

    def grade(grader, groups):
        grader.exhausted = "The judge has made its calls" if isinstance(grader, JudgeReward) and groups else None
        return [[float(mesh().rank)] * len(group.replies) for group in groups]

    stage = Grpo.model_validate({"kind": "grpo", "data": [{"path": "unused"}], "rewards": ["math", judge]})
    with patch.object(MathReward, "score_groups", grade), patch.object(JudgeReward, "score_groups", grade):
        (scorer := RanksScorer(Scorer(stage.rewards))).connect()
        verdicts = scorer.score(3 * [Group({"rewards": ["math", "judge"]}, [Reply.of("1")])])
    return [verdict.parts for (verdict,) in verdicts], scorer.exhausted


def test_only_the_first_rank_calls_a_judge_and_all_learn_of_its_cap(server):
    parts = [{"math": rank, "judge": 0} for rank in (0, 1, 0)]
    assert on_ranks(2, scored_by_rank, settings(server)) == 2 * [(parts, "The judge has made its calls")]


def started_vllm(folder):
    """Return what a stand-in for vLLM saw as it started, and the launcher's variables that were left afterwards."""

    def start(_, distributed_executor_backend, **__):
        return distributed_executor_backend, os.environ["RANK"], os.environ["LOCAL_RANK"]

    with patch.dict(sys.modules, vllm=SimpleNamespace(LLM=start)):
        return Vllm(folder, 64).llm, os.environ.keys() & set(LAUNCHER_VARIABLES)


def test_each_rank_starts_a_vllm_in_the_process_group_that_exists(base):
    assert on_ranks(2, started_vllm, base) == [(("external_launcher", rank, "0"), set()) for rank in "01"]


def synced_weights(folder, layout):
    """Return the weights for a sampler on a GPU, and the types in which matrices were gathered."""
    model = load_model(folder, training=True)
    with computing_in(torch.bfloat16), patch.object(DTensor, "full_tensor", autospec=True) as gather:
        gather.side_effect = FULL_TENSOR
        shard(model, layout)
        weights = dict(current_weights(model, tensor_specs(folder)))
    return weights, {call.args[0].dtype for call in gather.call_args_list if call.args[0].dim() > 1}


def test_weights_are_gathered_in_bf16_from_replicas_and_divided_experts(tmp_path):
    make_model("qwen3_5_moe_text").save_pretrained(tmp_path)
    layouts = [Layout(shard=2, expert=2), Layout(expert=2)]
    whole, _ = synced_weights(tmp_path, Layout())
    assert all(each.dtype == (torch.bfloat16 if each.dim() > 1 else torch.float32) for each in whole.values())
    for found in on_ranks(4, lambda: [synced_weights(tmp_path, layout) for layout in layouts]):
        for weights, types in found:
            torch.testing.assert_close(weights, whole, rtol=0, atol=0)
            assert types == {torch.bfloat16}


def test_a_tools_stage_runs_on_two_ranks_as_on_one(warm):
    (warm.folder / "game.py").write_text(
        "class Game:\n"
        "    def move(self, steps: int): return steps\n"
        "    def reward(self, completion): return len(completion) % 2\n"
    )
    write_rows(warm.folder / "game.jsonl", [{"prompt": f"Copy {n}"} for n in range(4)])
    stage = "stages.tools={data: game.jsonl, tools: game.py, steps: 2, batch_size: 3, max_new_tokens: 3, validation: 0}"
    sets = ["sft=null", "dpo=null", "grpo=null", "export=false", "gates.tolerance=1", stage, "tools.sample_groups=3"]
    for devices in (1, 2):
        warm.run(*sets, f"tools.resources.devices={devices}", options=["--workdir", str(devices)])
    one, two = (warm.folder / f"{devices}/runs/small/tools" for devices in (1, 2))
    assert read_rows(two / "rollouts.jsonl") == read_rows(one / "rollouts.jsonl")
    manifests = [read_json(each / "manifest.json") for each in (one, two)]
    assert [each["result"]["devices"] for each in manifests] == [1, 2] and manifests[0]["key"] == manifests[1]["key"]
