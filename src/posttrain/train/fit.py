"""Training a stage to its end, from wherever it last stopped, and saving the model."""

import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model
from torch import Tensor

from posttrain.files import read_json, write_json
from posttrain.model import ranks
from posttrain.model.layout import save_like
from posttrain.model.load import Model, load_model
from posttrain.model.shard import gather_trained
from posttrain.train import checkpoints, metrics
from posttrain.train.base import Job, WholeBatchTrainer, lora_config


def fit(trainer: WholeBatchTrainer, parent: Path, out: Path) -> dict[str, Any]:
    """The first rank writes `model/` and `metrics.jsonl`, and returns a summary."""
    job = trainer.job
    checkpoint = ranks.gather(checkpoints.latest(job.scratch) if ranks.is_first() else None)[0]
    start = checkpoints.step_of(checkpoint) if checkpoint else 0
    job.progress(start, len(trainer.order), "")
    before = {} if checkpoint else trainer.validate()
    if ranks.is_first():
        metrics.trim(job.metrics, start)
        if checkpoint:
            print(f"Resuming after step {start}.", flush=True)
        else:
            write_json(job.scratch / "before.json", before)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    gathered = gather_trained(trainer.model)
    if not ranks.is_first():
        return {}
    model = _assembled(gathered, job, parent) if gathered else trainer.model
    model = model.merge_and_unload() if isinstance(model, PeftModel) else model
    changed = save_like(parent, model.state_dict(), model.base_model_prefix, out / "model")
    job.renderer.save(out / "model")
    shutil.copyfile(job.metrics, out / "metrics.jsonl")
    lines = metrics.read(job.metrics)
    return {
        "steps": len(trainer.order),
        "devices": ranks.world_size(),
        "resumed_after": start,
        "before": read_json(job.scratch / "before.json"),
        "last": lines[-1],
        "speed": trainer.speed.summary(lines),
        "weights_changed": changed,
    }


def _assembled(trained: dict[str, Tensor], job: Job, parent: Path) -> Model:
    """An unsharded model with these weights, since an adapter can be folded only into whole ones."""
    model = load_model(parent, training=True)
    if config := lora_config(model, job):
        model = get_peft_model(model, config)
    for name, tensor in trained.items():
        model.get_parameter(name).data = tensor
    return model
