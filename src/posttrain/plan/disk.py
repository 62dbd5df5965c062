"""Estimate the disk space that a plan will take."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from posttrain.plan.checkpoint_retention import kept_by
from posttrain.plan.estimates import update_count
from posttrain.plan.plan import Plan
from posttrain.plan.resources import KNOWN_DIMS, stage_of
from posttrain.sizing.dims import ModelDims
from posttrain.store.checkpoints import CHECKPOINTS_WHILE_TRAINING
from posttrain.store.kinds import kind_of
from posttrain.store.results import Store
from posttrain.store.spec import Step
from posttrain.utils.files import size_text

BF16, FP32, WITH_MOMENTS = 2, 4, 12  # Bytes for each parameter.


@dataclass(frozen=True)
class DiskEstimate:
    results: int
    peak: int
    """The peak adds the largest set of checkpoints that exists during training."""
    free: int
    uncounted: list[str]
    """The sizes of these steps are not known yet."""

    @property
    def summary(self) -> str:
        sizes = f"about {size_text(self.results)} more, and {size_text(self.peak)} at the peak"
        if self.uncounted and not self.peak:
            return f"Disk: no estimate yet, since the size of {self.uncounted[0]} is unknown."
        more = f" and {len(self.uncounted) - 3} more" if self.uncounted[3:] else ""
        unknown = f" Not counted: {', '.join(self.uncounted[:3])}{more}." if self.uncounted else ""
        return f"Disk: {sizes}. {size_text(self.free)} is free, whatever your quota.{unknown}"

    @property
    def warning(self) -> str | None:
        fix = "Try `posttrain clean`, a larger `keep_every`, or another --workdir."
        short = f"The run needs about {size_text(self.peak)} of disk, and {size_text(self.free)} is free. {fix}"
        return short if self.peak > self.free else None


def estimate_disk(plan: Plan, steps: list[Step], store: Store) -> DiskEstimate:
    sizes = _Sizes(plan, store)
    left = sorted({step.id: step for step in reversed(steps)}.values(), key=steps.index)
    kept = {step.name: sizes.result(step) for step in left}
    total = sum(filter(None, kept.values()))
    saving = [(step.branch, sizes.while_training(step)) for step in left if kind_of(step.kind).disk == "training"]
    # A sweep's trials can train side by side.
    most = max([sum(size for branch, size in saving if branch), *(size for _, size in saving)])
    free = shutil.disk_usage(next(filter(Path.exists, [store.workdir, *store.workdir.parents]))).free
    return DiskEstimate(total, total + most, free, [name for name, size in kept.items() if size is None])


class _Sizes:
    def __init__(self, plan: Plan, store: Store) -> None:
        self.store, self.dims, self.steps = store, plan.dims, {step.id: step for step in plan.steps}
        self.model = self._fetched(plan.base)

    def result(self, step: Step) -> int | None:
        match kind_of(step.kind).disk:
            case "download":
                return self._fetched(step)
            case "dataset":  # Compressed token ids take about as much as their text.
                sources = [self.steps[id] for name, id in step.inputs.items() if name.startswith("data/")]
                return sum(filter(None, map(self._fetched, sources)))
            case "generated":  # How many replies will pass is not known.
                return None
            case "training":
                return self._trained(step)
            case "model":
                return self.model
            case "negligible":
                return 0

    def while_training(self, step: Step) -> int:
        """Return the size of the resume checkpoints. A new one is complete before the oldest is deleted."""
        count = update_count(step, self.store)
        saves = -(-count // stage_of(step).save_every) if count else CHECKPOINTS_WHILE_TRAINING + 1
        return min(saves, CHECKPOINTS_WHILE_TRAINING + 1) * WITH_MOMENTS * self._parameters(step)

    def _fetched(self, step: Step) -> int | None:
        if manifest := self.store.manifest(step.id):
            return sum(file.size for file in manifest.files.values())
        if step.reads or "generated" in step.settings:
            return sum(Path(path).stat().st_size for path in step.reads)
        known: ModelDims | None = KNOWN_DIMS.get(step.settings.get("hub", ""))
        return BF16 * known.parameters if known else None

    def _parameters(self, step: Step) -> int:
        lora = stage_of(step).lora
        return 0 if self.dims is None else self.dims.adapters(lora.rank) if lora else self.dims.parameters

    def _trained(self, step: Step) -> int | None:
        stage, keep, count = stage_of(step), kept_by(step), update_count(step, self.store)
        if self.model is None or self.dims is None or (stage.keep_every and not count):
            return None
        regular = range(stage.keep_every, count or 0, stage.keep_every) if stage.keep_every else []
        models = len({*regular, *keep.models_at(count or 0), count or 0})
        each = FP32 * self._parameters(step) if stage.quantize else self.model
        return models * each + len(keep.states) * WITH_MOMENTS * self._parameters(step)
