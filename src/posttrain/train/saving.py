"""The model that is being trained, as a folder in its parent's layout."""

from pathlib import Path

from peft import PeftModel, get_peft_model
from torch import Tensor

from posttrain.model import ranks
from posttrain.model.layout import save_like
from posttrain.model.load import Model, load_model
from posttrain.model.shard import gather_trained
from posttrain.train.job import Job, lora_config


def write_model(model: Model, job: Job, parent: Path, out: Path) -> int:
    """Every rank must call this, and training can go on after it. Gives how many numbers differ from the parent's."""
    if ranks.world_size() > 1 or isinstance(model, PeftModel):
        trained = gather_trained(model)
        model = _assembled(trained, job, parent) if ranks.is_first() else None
    if not ranks.is_first():
        return 0
    changed = save_like(parent, model.state_dict(), model.base_model_prefix, out)
    job.renderer.save(out)
    return changed


def _assembled(trained: dict[str, Tensor], job: Job, parent: Path) -> Model:
    """A copy in main memory with these weights, since an adapter can be folded only into whole ones."""
    model = load_model(parent, training=True, on_device=False)
    if config := lora_config(model, job):
        model = get_peft_model(model, config)
    for name, tensor in trained.items():
        model.get_parameter(name).data = tensor
    return model.merge_and_unload() if config else model
