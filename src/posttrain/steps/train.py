"""SFT, DPO or GRPO, from the parent's model."""

from posttrain.chat.render import Renderer
from posttrain.model import ranks
from posttrain.model.forward import Forward
from posttrain.recipe.stages import Dpo, Grpo
from posttrain.rewards.scorer import Scorer
from posttrain.steps.context import Context, Result
from posttrain.steps.models import open_forward
from posttrain.steps.reference import read_reference
from posttrain.steps.scoring import open_scorer
from posttrain.steps.sharded import open_prepared, run_sharded
from posttrain.train import metrics
from posttrain.train.base import Job, WholeBatchTrainer
from posttrain.train.dpo import DpoTrainer
from posttrain.train.fit import fit
from posttrain.train.grpo import GrpoTrainer
from posttrain.train.sft import SftTrainer


def run(context: Context) -> Result:
    return (
        _train(context)
        if isinstance(context.stage, Grpo)
        else run_sharded(_train, context, context.stage.resources.devices)
    )


def _train(context: Context) -> Result:
    scratch, data = context.work.scratch, open_prepared(context)
    seed, renderer = context.settings["seed"], Renderer(context.model)
    job = Job(context.stage, seed, data, renderer, scratch, context.progress, context.must_pause)
    scorer = open_scorer(context, job.stage.rewards if isinstance(job.stage, Grpo) else [])
    scorer.connect()  # Before the model, which takes long to load.
    forward, how = open_forward(context, context.model, job.stage)
    result = fit(_trainer(forward, job, context, scorer), context.model, context.out)
    if not ranks.is_first():
        return {}
    lines = metrics.read(job.metrics)
    if isinstance(job.stage, Grpo) and not any(line["varied_groups"] for line in lines):
        context.warn("The replies to each prompt always got the same reward, so this stage learned nothing.")
    elif not result["weights_changed"]:
        context.warn("Rounded to the base's precision, no weight changed. Train longer or at a higher rate.")
    if unscored := sum(line.get("no_verdict", 0) for line in lines):
        context.warn(
            f"{unscored:.0f} replies got no verdict, and were left out of their groups. {scorer.reasons()}".strip()
        )
    return result | how


def _trainer(forward: Forward, job: Job, context: Context, scorer: Scorer) -> WholeBatchTrainer:
    if isinstance(job.stage, Dpo):
        reference = read_reference(context.inputs["reference"]) if "reference" in context.inputs else {}
        return DpoTrainer(forward, job, job.stage, reference)
    return GrpoTrainer(forward, job, job.stage, scorer) if isinstance(job.stage, Grpo) else SftTrainer(forward, job)
