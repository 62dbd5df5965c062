"""Training on a few rows, without the store or a worker."""

from dataclasses import replace

from posttrain.chat.render import Renderer
from posttrain.data import toy
from posttrain.data.examples import Prepared, tokenise, write_examples, write_split
from posttrain.data.normalise import normalise
from posttrain.model.forward import ModelRunner
from posttrain.model.load import load_model
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.rewards.scorer import Scorer
from posttrain.sizing.dims import LoadOptions
from posttrain.sizing.layout import Layout
from posttrain.train.algorithms import algorithm_for
from posttrain.train.context import TrainContext
from posttrain.train.engines import TransformersEngine
from posttrain.train.learner import TorchLearner
from posttrain.train.trainer import Trainer
from support.files import read_rows
from support.metrics import TIMINGS


def make_job(folder, model, rows, kind="sft", progress=lambda *_: None, **settings):
    """Make the context of a training on these rows, without the store."""
    extra = {"rewards": ["math"], "max_new_tokens": 4} if kind == "grpo" else {}
    extra |= {"teacher": "base"} if kind == "distill" else {}
    written = {"kind": kind, "data": [{"path": "unused"}], "gradient_checkpointing": False, **extra, **settings}
    stage, renderer = STAGE_KINDS[kind].model_validate(written), Renderer(model)
    (folder / "scratch").mkdir(parents=True, exist_ok=True)
    routed = {"rewards": [reward.label for reward in stage.graders]} if stage.graders else {}
    rows = [normalise(row, stage.rows) | routed for row in rows]
    write_examples(folder, [tokenise(row, renderer, 512).compact() for row in rows])
    write_split(folder, list(range(len(rows))), [])
    return TrainContext(
        stage, 0, model, Prepared(folder, folder / "examples.arrow"), renderer, folder / "scratch", progress
    )


def make_trainer(job, folder, teacher=None):
    loading = LoadOptions(quantized=bool(job.stage.quantize))
    forward = ModelRunner(
        load_model(folder, training=True, loading=loading), Layout(job.stage.micro_batch_tokens or 2048)
    )
    frozen = {
        name: ModelRunner(load_model(teacher if own else folder)) for name, own in job.stage.frozen_models.items()
    }
    algorithm = algorithm_for(replace(job, parent=folder, frozen_models=frozen, scorer=Scorer(job.stage.graders)))
    if job.stage.kind == "dpo":
        algorithm.reference = dict.fromkeys(job.data.train, (-10.0, -12.0))
    return Trainer(algorithm, TorchLearner(forward, algorithm), TransformersEngine(forward))


def sample(trainer, prompts, sampling=None):
    algorithm = trainer.algorithm
    return algorithm.scheduler.engine.generate(prompts, sampling or algorithm.sampling, trainer)


def train(folder, base, kind="sft", rows=None, teacher=None, **settings):
    job = make_job(folder, base, rows or toy.rows(kind)[:8], kind, **settings)
    return make_trainer(job, base, teacher).fit(folder / "out")


class Killed(Exception):
    pass


def killed_at(last):
    def progress(step, *_):
        if step == last:
            raise Killed

    return progress


def curve(folder):
    return [
        {key: value for key, value in line.items() if key not in TIMINGS}
        for line in read_rows(folder / "out/metrics.jsonl")
    ]
