"""Start one sandbox's container, hold it to its limits, and end it.

A job on LUMI can make no cgroup, and a limit on a user's processes would count other episodes' too. So the limits are
checked from outside, ten times a second, and a container that exceeds one is killed.
"""

import glob
import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from posttrain.images.apptainer import ContainerCli, mount_option
from posttrain.store.sandboxes import ContainerSpec
from posttrain.utils.errors import StepError

HOME = "/home/agent"
PAGE, MIN_FREE, END_SECONDS = 4096, 2**26, 60
# The container starts once its limits are set, and is killed when the server's end of the pipe closes, however that
# happens. The kernel's own signal for that does not reach a setuid program. `set -m` leaves it SIGINT.
GUARD = 'set -m; read -r _; "$@" <&1 2>&1 & exec >/dev/null; read -r _; kill -9 $!; wait'


def _command(program: ContainerCli, image: Path, spec: ContainerSpec, folder: Path) -> list[str]:
    scratch = folder / spec.scratch
    writable = {"/dev/shm": scratch / "shm"} | {target: folder / name for target, name in spec.writable.items()}
    readable = {target: folder / name for target, name in spec.readable.items()}
    for path in (scratch / "home", *writable.values(), *readable.values()):
        path.mkdir(parents=True, exist_ok=True)
    options = ["--containall", "--no-eval", "--no-mount", "hostfs,cwd", "--pwd", "/"]
    options += [] if spec.online else ["--net", "--network", "none"]
    options += ["--workdir", str(scratch), "--home", f"{scratch / 'home'}:{HOME}"]
    for target, path in sorted((writable | readable).items()):
        options += ["--mount", mount_option(str(path), target, *["ro"] * (target in readable))]
    return [program.path, "--silent", "exec", *options, str(image), "bash", "--noprofile", "--norc"]


def _descendants(pid: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each process below this one with its threads, parents first."""
    waiting = [pid]
    for each in waiting:
        with suppress(OSError):
            threads = list(map(int, os.listdir(f"/proc/{each}/task")))  # noqa: PTH208 - this runs very often
            yield from [(each, threads)] * (each != pid)
            for thread in threads:
                waiting += map(int, Path(f"/proc/{each}/task/{thread}/children").read_bytes().split())


def _kibibytes(pid: int, file: str, fields: tuple[bytes, ...]) -> int | None:
    try:
        lines = Path(f"/proc/{pid}/{file}").read_bytes().splitlines()
    except OSError:
        return None
    return sum(int(line.split()[1]) for line in lines if line.startswith(fields)) if lines else None


def _holds_more_than(pids: list[int], limit: int) -> bool:
    """Count memory beyond mapped files. The quick count has a page once for each fork, so a slower one confirms it."""
    quick = [_kibibytes(pid, "status", (b"RssAnon", b"RssShmem", b"VmSwap")) or 0 for pid in pids]
    shares = (_kibibytes(pid, "smaps_rollup", (b"Pss_Anon", b"Pss_Shmem", b"SwapPss")) for pid in pids)
    exact = (own if share is None else share for own, share in zip(quick, shares, strict=True))
    return 1024 * sum(quick) > limit and 1024 * sum(exact) > limit


def _unlinked_bytes(pids: list[int]) -> int:
    """Count the files that are deleted and still open."""
    sizes = {}
    for pid in pids:
        for link in glob.glob(f"/proc/{pid}/fd/*"):  # noqa: PTH207 - it skips a process that has ended
            with suppress(OSError):
                found = Path(link).stat()
                sizes[found.st_dev, found.st_ino] = 512 * found.st_blocks * (found.st_nlink == 0)
    return sum(sizes.values())


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in b"ZX"
    except OSError:
        return True


def disk_use(folder: Path, most: float = float("inf")) -> tuple[int, bool]:
    """Count a folder's bytes up to `most`, with a page for an empty file, and say if all of it could be listed."""
    total, waiting, whole = 0, [str(folder)], True
    while waiting and total <= most:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        total += max(PAGE, 512 * entry.stat(follow_symlinks=False).st_blocks)
                        waiting += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except OSError as error:
            whole &= isinstance(error, FileNotFoundError | NotADirectoryError)
    return total, whole


def remove_sandbox(folder: Path) -> None:
    """Use coreutils if need be, which follow no link and manage folders of any depth and mode."""
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]) if folder.exists() else ():
        subprocess.run([*command, str(folder)], capture_output=True)


class Container:
    def __init__(self, spec: ContainerSpec, folder: Path, cores: list[int], allowed: int | None) -> None:
        self.spec, self.folder, self.cores = spec, folder, set(cores)
        limits = spec.limits
        self.allowed = allowed or (disk_use(folder)[0] + limits.disk if limits else 0)
        self.was_full, self.was_seen = False, False
        self.used = self.used_at_first = self._used_on_disk()
        self.guard: subprocess.Popen[bytes] | None = None
        self.exceeded: str | None = None

    def start(self, program: ContainerCli, image: Path, stream: int) -> None:
        """Start bash on the stream. It gets none of the user's variables, some of which would add mounts."""
        env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(self.folder)} | program.variables
        try:
            command = ["bash", "-c", GUARD, "guard", *_command(program, image, self.spec, self.folder)]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": stream, "stderr": subprocess.DEVNULL}
            self.guard = guard = subprocess.Popen(command, env=env, cwd="/", start_new_session=True, bufsize=0, **pipes)
            os.sched_setaffinity(guard.pid, self.cores)
            resource.prlimit(guard.pid, resource.RLIMIT_CORE, (0, 0))
            if limits := self.spec.limits:
                resource.prlimit(guard.pid, resource.RLIMIT_FSIZE, 2 * (limits.disk + PAGE,))
            # If the node runs out of memory all the same, the kernel then kills a sandbox and not the training.
            Path(f"/proc/{guard.pid}/oom_score_adj").write_text("1000")
            assert guard.stdin
            guard.stdin.write(b"\n")
        except OSError as error:
            os.write(stream, f"{error.strerror}\n".encode())
            self.kill()
        finally:
            os.close(stream)

    def _used_on_disk(self) -> int:
        found = os.statvfs(self.folder)
        self.was_full |= found.f_bavail * found.f_frsize < MIN_FREE
        return (found.f_blocks - found.f_bfree) * found.f_frsize + (found.f_files - found.f_ffree) * PAGE

    def exceeds(self) -> bool:
        if not (limits := self.spec.limits) or not self.guard:
            return False
        found = list(islice(_descendants(self.guard.pid), limits.processes + 64))
        threads = [thread for _, own in found[2:] for thread in own]  # The runtime has two processes of its own.
        if len(threads) > limits.processes:
            self.exceeded = f"had more than {limits.processes} processes and threads"
        elif _holds_more_than([pid for pid, _ in found], limits.memory):
            self.exceeded = f"used more than {limits.memory / 2**30:g} GiB of memory"
        # Listing a repository takes long, so that waits until the whole file system has changed.
        elif abs((used := self._used_on_disk()) - self.used) > limits.disk / 4:
            self.used = used
            self._check_disk(_unlinked_bytes([pid for pid, _ in found]))
        for thread in threads:
            with suppress(OSError):
                if not os.sched_getaffinity(thread) <= self.cores:
                    os.sched_setaffinity(thread, self.cores)
        return bool(self.exceeded)

    def _check_disk(self, unlinked: int) -> None:
        """A folder that cannot be listed is taken to hold all by which the file system has grown."""
        if limits := self.spec.limits:
            (listed, whole), grown = disk_use(self.folder, self.allowed), self._used_on_disk() - self.used_at_first
            if listed + unlinked > self.allowed or (not whole and grown > limits.disk):
                self.exceeded = self.exceeded or f"wrote more than {limits.disk / 2**30:g} GiB of files"

    def kill(self) -> None:
        """Kill the runtime and the container's first process, which ends only after all the others have."""
        guard, self.guard = self.guard, None
        if guard is None:
            return
        first = [pid for pid, _ in islice(_descendants(guard.pid), 3)]
        for pid in reversed(first):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self.was_seen = len(first) == 3
        assert guard.stdin
        guard.stdin.close()
        guard.wait()
        deadline = time.monotonic() + END_SECONDS
        while not all(map(_has_ended, first)) and time.monotonic() < deadline:
            time.sleep(0.002)

    def verdict(self) -> str | None:
        """Say which limit was exceeded. A disk that something else has filled is no fault of this episode's."""
        if not (self.spec.limits or self.was_seen):  # Only our own scripts run without limits, and they leave a shell.
            raise StepError("the container's processes cannot be listed, so no limit would hold")
        self._check_disk(0)
        if self.was_full and not self.exceeded:
            raise StepError(f"the node's {self.folder.parents[1]} is full")
        return self.exceeded
