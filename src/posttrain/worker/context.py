"""A step's function is given a `Context`. This module also detects damaged inputs and a full disk."""

import os
import tempfile
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from posttrain.data.prefix_files import unchanged_files
from posttrain.recipe.generate import read_data_stage
from posttrain.recipe.stages import DataStage, Stage, read_stage
from posttrain.sizing.dims import LoadOptions
from posttrain.store.checkpoints import MODELS_FOLDER, STATES_FOLDER, checkpoint_name, kept_model
from posttrain.store.kinds import StepKind
from posttrain.store.results import Manifest, Store, WorkFolder
from posttrain.store.runs import Run
from posttrain.store.spec import Spec, Step
from posttrain.utils.errors import DISK_FULL_ERRNOS, InputError, PosttrainError, as_failure, disk_full_error
from posttrain.utils.files import hash_files, retry_io

PROBE_BYTES = 2**20
REPORT_SECONDS = 2

Result = dict[str, Any]
"""A step returns this summary, which is kept in its manifest."""


@dataclass
class Context:
    settings: dict[str, Any]
    inputs: dict[str, Path]
    work: WorkFolder
    run: Run
    spec: Spec | None = None
    warnings: list[str] = field(default_factory=list)
    silent: bool = False
    """Of several ranks, only the first reports progress."""
    _reported: float = 0
    _told_to_go_on: float = 0

    @classmethod
    def of(cls, spec: Spec) -> "Context":
        store = Store(Path(spec.workdir))
        inputs = {name: store.folder(id) for name, id in spec.step.inputs.items()}
        return cls(spec.step.settings, inputs, store.work(spec.step.id), Run(store, spec.run), spec)

    @property
    def out(self) -> Path:
        return self.work.out

    @property
    def model(self) -> Path:
        return kept_model(self.inputs["model"], None if self.adapter else self.settings.get("checkpoint"))

    @property
    def adapter(self) -> Path | None:
        """Return the adapter that the earlier stages of a quantised recipe have trained, if there is one."""
        result = self.inputs.get("adapter")
        return result and kept_model(result, self.settings.get("checkpoint"))

    @cached_property
    def loading(self) -> LoadOptions:
        quantized = "quantize" in self.settings or "quantize" in self.settings.get("stage", {})
        return LoadOptions(quantized, self.adapter, unchanged_files(self.settings.get("prefixes", [])))

    def origin(self, name: str) -> str:
        """Return an id for an input that stays the same when its result is adopted under another key."""
        manifest = self.run.store.manifest(self.inputs[name].name)
        return manifest.origin if manifest else self.inputs[name].name

    def manifest(self, name: str) -> Manifest:
        manifest = self.run.store.manifest(self.inputs[name].name)
        assert manifest is not None
        return manifest

    def file(self, name: str) -> Path:
        """Return the one file of a fetched input."""
        return next(self.inputs[name].glob("part-*"))

    @property
    def stage(self) -> Stage:
        return read_stage(self.settings["stage"])

    @property
    def data_stage(self) -> DataStage:
        """Return the settings of a stage that reads rows, but may not train."""
        return read_data_stage(self.settings["stage"])

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        """Report progress. A Slurm job takes a step that stops reporting for hung."""
        # The last count is never skipped, as it may stand for long.
        if not self.silent and (done == total or time.monotonic() - self._reported > REPORT_SECONDS):
            self._reported = time.monotonic()
            self.work.write_note("progress", {"done": done, "total": total, "note": note})

    @retry_io
    def must_pause(self) -> bool:
        """Say whether the step must save and stop, because its job is running out of time or budget."""
        if time.monotonic() - self._told_to_go_on < REPORT_SECONDS:  # Sampling asks at every token.
            return False
        if self.spec and self.spec.allocation and Path(self.spec.allocation.stop_file).exists():
            return True
        self._told_to_go_on = time.monotonic()
        return False

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            print(f"Warning: {message}")
            self.warnings.append(message)


def _may_read(step: Step, kind: StepKind, source: str, name: str) -> bool:
    top, *rest = Path(name).parts
    reads_weights = source == "model" if kind.reads == "model input" else kind.reads != "no weights"
    if name.endswith(".safetensors") and not reads_weights:
        return False
    if top not in (MODELS_FOLDER, STATES_FOLDER) or kind.reads == "everything":
        return True
    if kind.reads == "all models":
        return top == MODELS_FOLDER
    return rest[0] == checkpoint_name(step.settings.get("checkpoint" if top == MODELS_FOLDER else "fork", 0))


def check_inputs(step: Step, kind: StepKind, context: Context) -> None:
    """Verify the inputs' hashes. Weights with a damaged block still load, and would be trained on silently."""
    store = context.run.store
    wanted = {
        store.folder(step_id) / name: (step_id, file.sha256)
        for source, step_id in step.inputs.items()
        if (manifest := store.manifest(step_id))
        for name, file in manifest.files.items()
        if _may_read(step, kind, source, name)
    }
    for done, (path, found) in enumerate(zip(wanted, hash_files(wanted), strict=True), 1):
        context.progress(done, len(wanted), "inputs checked")
        step_id, sha256 = wanted[path]
        if found != sha256:
            name = next((each.name for each in context.run.read_lock().steps if each.id == step_id), "STAGE")
            raise InputError(
                f"{path} was changed or damaged after {name} wrote it. "
                f"Restore it, or compute that step again with --rerun {name}."
            )


def failure_of(error: Exception, work: WorkFolder) -> PosttrainError:
    """Turn an exception into a step's failure. Libraries report a full disk in many ways, so the disk is probed."""
    failure = as_failure(error)
    if failure.status != PosttrainError.status:
        return failure
    named = (words for words in map(os.strerror, DISK_FULL_ERRNOS) if words in str(failure))
    cause = next(named, None) or _probe_disk(work.folder)
    return disk_full_error(work.folder, cause) if cause else failure


def _probe_disk(folder: Path) -> str | None:
    """Try a write, since free space says nothing of a quota. Return the error's text if there is no room."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(PROBE_BYTES))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.strerror if error.errno in DISK_FULL_ERRNOS else None
    return None
