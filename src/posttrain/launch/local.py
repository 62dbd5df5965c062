"""The local executor runs one step after another on this machine, in long-lived worker processes."""

import json
import select
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from posttrain.launch.progress import console, progress_display, warn
from posttrain.launch.runtime import ProcessCommand, Runtime
from posttrain.plan.checks import check_prepared
from posttrain.recipe.generate import GENERATE
from posttrain.report.status import examples_line, generated_line, mix_lines, sweep_line
from posttrain.store import coordination
from posttrain.store.runs import Run
from posttrain.store.spec import Step
from posttrain.utils.errors import StepError, TransientError, crash_error, error_for
from posttrain.utils.files import retry_io, write_json

TICK_SECONDS = 2
RETRY_DELAYS = (2, 20, 60)
"""A step whose file system failed is tried again after each of these delays, in seconds."""


class Worker:
    """This is the host's handle on a process that runs steps (`worker/runner.py`)."""

    def __init__(self, command: ProcessCommand, log: Path) -> None:
        self.log = log
        with log.open("w") as errors:
            # In a session of its own, Ctrl-C reaches only the launcher, which then closes the pipe.
            self.process = subprocess.Popen(
                command.arguments,
                env=command.env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )

    def run(self, spec: Path, tick: Callable[[], None]) -> int:
        """Run a step, calling `tick` meanwhile. Return its exit status, which is negative for a signal."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(str(spec)), file=self.process.stdin, flush=True)
        while not select.select([self.process.stdout], [], [], TICK_SECONDS)[0]:
            tick()
        if not (reply := self.process.stdout.readline()):
            self.close()  # Its log is complete only once it has ended.
            raise StepError(f"The process that runs steps has ended. {self.log_tail()}")
        return int(reply)

    def log_tail(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-8:]
        return "\n  ".join([f"From {self.log}:", *lines]) if lines else ""

    def close(self) -> None:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(timeout=3)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()


def report_step(run: Run, step: Step, how: str) -> None:
    """Print a finished step, and raise if the run must not go past it."""
    manifest = run.store.manifest(step.id)
    assert manifest is not None
    verdict = f": {manifest.result['verdict']}" if step.kind == "gate" else ""
    console.print(f"{step.name:<30} {how}{verdict}")
    for line in mix_lines(manifest.result) if step.kind == "prepare" else []:
        console.print(f"  {line}")
    if line := examples_line(manifest.result.get("worked_examples", {})):
        console.print(f"  {line}")
    if step.kind == "choose":
        console.print(f"  {sweep_line(manifest.result['sweep'])}")
    if step.kind == "fetch_images":
        console.print(f"  {manifest.result['images']} task images, {manifest.result['bytes'] / 2**30:.2f} GiB")
    if step.kind == GENERATE:
        console.print(f"  {generated_line(manifest.result)}")
    warn(*manifest.warnings, indent="  ")
    check_prepared(step, manifest)
    if step.kind == "gate":
        run.pass_gate(step.id)


class LocalExecutor:
    def __init__(self, steps: list[Step], runtime: Runtime, run: Run) -> None:
        self.steps, self.runtime, self.run, self.store = steps, runtime, run, run.store
        self.workers: dict[tuple[bool, str | None], Worker] = {}
        self.cleanup = ExitStack()

    def execute(self, again: Iterable[str] = ()) -> None:
        """Run the steps that are not current or are in `again`. It stops at the first failed step or gate."""
        rerun = set(again)
        with self.cleanup:
            for step in self.steps:
                started = time.monotonic()
                computed = step.id in rerun or not self.store.is_current(step)
                if computed:
                    self._compute_with_retries(step, step.id in rerun)
                    self.run.record()
                    computed = not ((made := self.store.manifest(step.id)) and made.adopted_from)
                rerun.discard(step.id)
                report_step(self.run, step, f"done in {time.monotonic() - started:.1f} s" if computed else "reused")

    def _worker(self, step: Step) -> Worker:
        """Return the step's worker. Fetching has its own, as libraries decide at import whether they are offline."""

        def worker_key(each: Step) -> tuple[bool, str | None]:
            return each.fetches, self.runtime.spec(each, self.run).image_name

        if (key := worker_key(step)) not in self.workers:
            steps = [each for each in self.steps if worker_key(each) == key]
            kinds = [] if step.fetches else sorted({each.kind for each in steps})
            reads = [path for each in steps for path in each.reads]
            image, sandboxes = self.runtime.image_for(step), any(each.needs.sandboxes for each in steps)
            command = self.runtime.command(["serve", *kinds], image, reads, step.fetches, sandboxes)
            log = self.run.folder / f"{'fetcher' if step.fetches else 'worker'}{f'-{key[1]}' if key[1] else ''}.log"
            self.workers[key] = self.cleanup.enter_context(closing(Worker(command, log)))
        return self.workers[key]

    def _compute_with_retries(self, step: Step, again: bool) -> None:
        if coordination.is_held(self.store.lock(step.id)):
            console.print(f"{step.name}: waiting for another run that is computing the same step.")
        if again:
            with coordination.hold(self.store.lock(step.id)):
                self.store.work(step.id).start_over()
        for delay in (*RETRY_DELAYS, None):
            try:
                self._compute(step)
                return
            except TransientError as error:
                if delay is None:
                    advice = "Once it is back, running again resumes."
                    raise StepError(f"{error} So did {len(RETRY_DELAYS)} more tries. {advice}") from None
                warn(f"{error} Going on in {delay} s.")
                time.sleep(delay)

    def _compute(self, step: Step) -> None:
        work, worker, path = self.store.work(step.id), self._worker(step), self.run.folder / "step.json"
        write_json(path, self.runtime.spec(step, self.run).model_dump())
        work.delete_notes("error")
        with progress_display(step.name, work) as tick:
            status = worker.run(path, tick)
        retry_io(path.unlink)(missing_ok=True)
        if self.store.is_current(step):
            return
        if (failure := work.failure()) is None:
            work.fail(failure := crash_error(status, worker.log_tail()))
        hint = f"\nIts log is {work.log}. Running again resumes." if failure.status == StepError.status else ""
        raise error_for(failure.status, f"{step.name}: {failure}{hint}")
