"""The trainer runs the updates, and between them the metrics, health checks, validation, checkpoints and pauses.

Local, sharded and veRL runs all use it. Among several ranks, each one runs the loop and the first writes the files.
"""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from posttrain.distributed.mesh import barrier, from_first_rank, is_first_rank, mesh
from posttrain.store.checkpoints import MODELS_FOLDER, STATES_FOLDER, checkpoint_name
from posttrain.train import checkpoints, metrics
from posttrain.train.algorithms.base import Algorithm
from posttrain.train.context import PROGRESS_FILE
from posttrain.train.learner import GradientNotFiniteError, Learner, NotFiniteError
from posttrain.train.metrics import Metrics
from posttrain.train.rollouts import RolloutEngine
from posttrain.utils.errors import DivergedError, InputError, PausedError, StepError
from posttrain.utils.files import link_or_copy, read_json, remove, rename_durably, write_json

LAST_GOOD = "last-good"
INITIAL_VALIDATION = "before.json"


class Trainer:
    def __init__(self, algorithm: Algorithm[Any, Any], learner: Learner, engine: RolloutEngine | None = None) -> None:
        self.algorithm, self.learner, self.context = algorithm, learner, algorithm.context
        self.done, self.total = 0, len(algorithm.batches)
        """These count the finished updates and all of the stage's updates."""
        self.history: list[Metrics] = []
        self._note = ""
        algorithm.connect(self, engine)

    def fit(self, out: Path) -> dict[str, Any]:
        """Train to the end, from wherever the stage last stopped. The first rank fills `out` and returns a summary."""
        resumed_after = self.resume()
        self.train()
        changed = self._write_model(out / "model")
        if self.context.data.validation:
            # The last validation measures the model as it was saved, after rounding.
            self.heartbeat()
            self.learner.read_model(out / "model")
            self._validate_if_due()
        return self._publish(out, resumed_after, changed) if is_first_rank() else {}

    def train(self) -> None:
        try:
            while self.done < self.total:
                self._after_update(*self.update())
        except Exception:
            with suppress(Exception):  # The first failure is the one to report.
                self.learner.finish_save()
            raise

    def update(self) -> tuple[Metrics, list[dict[str, Any]]]:
        """Learn from the next batch. Return its metrics and transcripts."""
        algorithm, learner = self.algorithm, self.learner
        learner.speed.start()
        batch = algorithm.next_batch(self.done)
        try:
            result = learner.update(batch, self.done, self.tick if algorithm.can_pause_in_loss else self.heartbeat)
        except NotFiniteError as error:
            # Weights that gave a finite loss are sound, unless this batch has already changed them.
            sound = isinstance(error, GradientNotFiniteError) and algorithm.optimizer_steps == 1
            self._stop(DivergedError(f"{error} at update {self.done + 1}. Lower the learning rate."), save=sound)
        for warning in result.warnings:
            self.context.warn(warning)
        line = {"loss": result.totals["loss"], "grad_norm": result.grad_norm, "learning_rate": result.learning_rate}
        line |= algorithm.metrics(batch, result.totals) | learner.speed.metrics(result.usage)
        return line, algorithm.transcripts(batch)

    def validate(self) -> Metrics:
        if not self.context.data.validation:
            return {}
        found = self.algorithm.validate(self.done, partial(self.learner.evaluate, tick=self.heartbeat))
        return {f"val_{name}": value for name, value in found.items()}

    def resume(self) -> int:
        """Load the newest intact checkpoint, and discard what was recorded after it. Return its update."""
        context = self.context
        checkpoint = from_first_rank(checkpoints.latest(context.scratch) if is_first_rank() else None)
        self.done = checkpoints.update_of(checkpoint) if checkpoint else 0
        self.heartbeat()
        if checkpoint:
            self._keep_state()  # A kill may have come between saving it and keeping it.
            self._check_kept()
        if is_first_rank():
            metrics.trim(context.metrics_file, self.done)
            metrics.trim_transcripts(context.rollouts_file, self.done)
            remove(context.scratch / LAST_GOOD)
        self.history = from_first_rank(metrics.read(context.metrics_file) if is_first_rank() else [])
        if checkpoint:
            self._restore(checkpoint)
        else:
            self._start_fresh()
        return self.done

    def heartbeat(self) -> None:
        """Report progress. A job that reports none for long is taken to hang, and one update can be long."""
        self.context.progress(self.done, self.total, self._note)

    def pause_if_asked(self) -> None:
        """Save and end the job if its time is nearly up. Every rank must call this."""
        if from_first_rank(is_first_rank() and self.context.must_pause()):
            self._save()
            raise PausedError(f"Saved after update {self.done}, to go on in the next job.")

    def tick(self) -> None:
        """Report progress and pause if asked, within work that can outlast the job's remaining time."""
        self.heartbeat()
        self.pause_if_asked()

    def save_and_fail(self, reason: str) -> NoReturn:
        """Save and fail, for a fault that the user can fix without losing the training so far."""
        self._save()
        raise StepError(reason)

    def _start_fresh(self) -> None:
        if self.context.fork:
            self.learner.fork(self.context.fork)
            if self.context.start.rows:  # Other rows than the origin's are read from their beginning.
                self.algorithm.restore(self.context.fork, 0)
        before = self.validate() if self.context.stage.validates_at(0, self.total) else {}
        if is_first_rank():
            write_json(self.context.scratch / INITIAL_VALIDATION, before)
            if before:
                self._report({"step": 0} | before)

    def _restore(self, checkpoint: Path) -> None:
        if is_first_rank():
            print(f"Resuming after update {self.done}.", flush=True)
        self.learner.restore(checkpoint)
        self.algorithm.restore(checkpoint, self.done)
        # A pause may have come in the middle of that update's validation.
        if self.done < self.total and not any(name.startswith("val_") for name in self.history[-1]):
            self._validate_if_due()

    def _check_kept(self) -> None:
        if damaged := from_first_rank(
            is_first_rank() and checkpoints.find_damaged_kept(self.context.scratch, self.done)
        ):
            raise InputError(
                f"{damaged} was changed or damaged since it was saved. "
                "Restore it, remove it to go on without it, or train the stage again with --rerun."
            )

    def _after_update(self, measured: Metrics, transcripts: list[dict[str, Any]]) -> None:
        context, stage = self.context, self.context.stage
        self.done += 1
        self.history.append(line := {"step": self.done} | measured)
        if is_first_rank():
            self._record(line, transcripts)
        # Export the model before checkpointing. Otherwise a resumed job would skip the export.
        named = self.done < self.total and self.done in context.keep.models_at(self.total)
        if named or stage.keeps_checkpoint(self.done, self.total):
            self._write_model(kept := context.scratch / MODELS_FOLDER / checkpoint_name(self.done))
            if is_first_rank():
                checkpoints.record_kept_hashes(context.scratch, self.done, kept)
        if failure := self.algorithm.diagnose(self.history):
            self._stop(failure, save=self.done < self.total)
        if self.done in (self.total, *context.keep.states):
            self._save()
            self._keep_state()
        elif self.done % stage.save_every == 0:
            self._start_save()
        if self.done < self.total:
            self._validate_if_due()
            self.pause_if_asked()

    def _record(self, line: Metrics, transcripts: list[dict[str, Any]]) -> None:
        metrics.append(self.context.metrics_file, line)
        for transcript in transcripts:
            metrics.append(self.context.rollouts_file, {"step": self.done} | transcript)
        self._report(line)
        shown = "reward" if "reward" in line else "loss"
        self._note = f"{shown} {line[shown]:.3f}"
        self.heartbeat()

    def _validate_if_due(self) -> None:
        """Add validation to the update's line, which is already written so that a pause can still save the update."""
        if self.context.stage.validates_at(self.done, self.total) and (found := self.validate()) and is_first_rank():
            metrics.amend(self.context.metrics_file, found)
            self._report({"step": self.done} | found)

    def _report(self, line: Metrics) -> None:
        print(" ".join(f"{name}={value:.5g}" for name, value in line.items()), flush=True)
        self.context.report(dict(line))

    def _stop(self, failure: StepError, save: bool) -> NoReturn:
        """Export the last good checkpoint's model, and raise the failure with that model's path."""
        if save:
            self._start_save()
        self.learner.finish_save()
        good = from_first_rank(checkpoints.last_good(self.context.scratch) if is_first_rank() else None)
        if not good:
            raise type(failure)(f"{failure} No checkpoint was saved before the trouble began.")
        self.learner.restore(good)
        self._write_model(folder := self.context.scratch / LAST_GOOD)
        raise type(failure)(f"{failure} The last good checkpoint is {good.name}, and its model is in {folder}.")

    def _write_model(self, folder: Path) -> int:
        """Write the model atomically. Return how many of its numbers differ from the parent's."""
        unfinished = self.context.scratch / "partial-model"
        for old in (unfinished, folder) if is_first_rank() else ():
            remove(old)
        changed = self.learner.write_model(unfinished)
        if is_first_rank():
            folder.parent.mkdir(exist_ok=True)
            rename_durably(unfinished, folder)
        barrier()
        return changed

    def _save(self) -> None:
        self._start_save()
        self.learner.finish_save()

    def _start_save(self) -> None:
        """Begin this update's checkpoint, which the learner writes while training goes on."""
        self.learner.finish_save()  # The one before may be of this same update.
        if self.done and not from_first_rank((self.context.scratch / checkpoint_name(self.done)).exists()):
            metrics.sync(self.context.metrics_file)
            files = self.algorithm.checkpoint_files(self.done) if is_first_rank() else {}
            self.learner.save(self.done, self.algorithm.is_healthy(self.history), files)

    def _keep_state(self) -> None:
        """Keep this update's checkpoint if a later stage forks from it."""
        scratch, name = self.context.scratch, checkpoint_name(self.done)
        kept, unfinished = scratch / STATES_FOLDER / name, scratch / "partial-state"
        if is_first_rank() and self.done in self.context.keep.states:
            for old in (unfinished, kept):
                remove(old)
            shutil.copytree(scratch / name, unfinished, copy_function=link_or_copy)
            write_json(unfinished / PROGRESS_FILE, self.context.progress_after(self.done).model_dump())
            kept.parent.mkdir(exist_ok=True)
            rename_durably(unfinished, kept)

    def _publish(self, out: Path, resumed_after: int, changed: int) -> dict[str, Any]:
        context = self.context
        for path in filter(Path.exists, (context.metrics_file, context.rollouts_file)):
            shutil.copyfile(path, out / path.name)
        for kept in filter(Path.exists, (context.scratch / MODELS_FOLDER, context.scratch / STATES_FOLDER)):
            # These are linked and not moved, since a kill empties `out` until the result is published.
            shutil.copytree(kept, out / kept.name, copy_function=link_or_copy)
        lines = metrics.read(context.metrics_file)
        for warning in self.algorithm.warnings(lines, changed):
            context.warn(warning)
        return {
            "steps": self.total,
            "devices": mesh().size,
            "resumed_after": resumed_after,
            "before": read_json(context.scratch / INITIAL_VALIDATION),
            "last": lines[-1],
            "speed": self.learner.speed.summary(lines),
            "weights_changed": changed,
        }
