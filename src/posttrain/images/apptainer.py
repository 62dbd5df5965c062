"""This module calls Apptainer or Singularity, and keeps the images that they make in the site's image folder.

Calls go through spython, with every outcome checked. An image's file is named by its content, so that a rebuild never
changes a queued job's image.
"""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posttrain.recipe.site import Site
from posttrain.redaction.secrets import redact
from posttrain.store import coordination
from posttrain.store.coordination import Notes
from posttrain.store.spec import Image
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import hash_file, remove
from posttrain.utils.processes import die_with_parent

# Through these, the host's environment would reach into every container.
INHERITED_BY_CONTAINERS = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_BIND|_MOUNT)")


def host_env() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not INHERITED_BY_CONTAINERS.match(name)}


def mount_option(source: str, target: str, *options: str) -> str:
    # Unlike --bind, --mount can quote commas, colons and line breaks.
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"src={source}", f"dst={target}", *options])
    return line.getvalue().removesuffix("\r\n")


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Replace this process's environment for a while, since spython accepts no other."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _is_limited_root() -> bool:
    """Detect root inside another container, which may lack a capability that Apptainer asks for."""
    if os.geteuid() != 0:
        return False
    bounding = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("CapBnd"))
    return not int(bounding.split()[1], 16) >> 24 & 1  # CAP_SYS_RESOURCE


@dataclass(frozen=True)
class ContainerCli:
    path: str
    cache: Path

    @classmethod
    def of(cls, site: Site, required: bool = True) -> "ContainerCli":
        names = [site.runtime] if site.runtime else ["apptainer", "singularity"]
        found = next(filter(None, map(shutil.which, names)), None)
        if found is None and required:
            raise InputError(f"PATH has no {' or '.join(names)}. `ci/install-apptainer.sh` installs Apptainer.")
        return cls(found or names[0], Path(site.image_dir).resolve() / "cache")

    @property
    def prefix(self) -> str:
        """The program's variables have this prefix. Apptainer also answers to the name singularity."""
        return "APPTAINER" if Path(self.path).resolve().name == "apptainer" else "SINGULARITY"

    @property
    def variables(self) -> dict[str, str]:
        return {f"{self.prefix}_NO_PRIVS": "1"} if _is_limited_root() else {}

    @contextmanager
    def _client(self, building: bool = False) -> Iterator[Any]:
        """Set up spython. It calls whatever PATH names `singularity`, so a script of that name stands in."""
        from spython.main import Client

        command = [*(["unshare", "-r"] if building and _is_limited_root() else []), self.path]
        # spython reads only a build's standard output, and would block once the other pipe is full.
        line = f'#!/bin/sh\nexec {shlex.join(command)} "$@"{" 2>&1" if building else ""}\n'
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "singularity").write_text(line)
            Path(folder, "singularity").chmod(0o700)
            # The default cache would fill a home folder's quota.
            env = {f"{self.prefix}_CACHEDIR": str(self.cache / "blobs")} | host_env() | self.variables
            with _environment(env | {"PATH": f"{folder}:{os.environ['PATH']}"}):
                yield Client

    def build(self, context: Path, definition: str, options: list[str], portable: bool) -> Path:
        """Build with --force, without which Apptainer does not replace an inherited label."""
        if self.prefix == "APPTAINER":
            # zstd is the quickest, but SingularityCE 4.1 cannot open it.
            options = [*options, "--mksquashfs-args", f"-comp {'gzip' if portable else 'zstd'} -Xcompression-level 1"]
        with self._client(building=True) as client, chdir(context):
            _, lines = client.build(
                definition, "image.sif", sudo=False, stream=True, force=True, options=options, quiet=True
            )
            return _await_image(context / "image.sif", lines, "build")

    def pull(self, reference: str, target: Path) -> Path:
        # Its cache would hold a second copy of every image.
        with self._client() as client, _environment(os.environ | {f"{self.prefix}_DISABLE_CACHE": "1"}):
            _, lines = client.pull(reference, name=str(target), force=True, stream=True, quiet=True)
            return _await_image(target, lines, "pull")

    def pull_readable(self, reference: str, target: Path) -> Path:
        """Pull a Docker image with every file readable. They are root's, and a container runs as its user."""
        build = [*(["unshare", "-r"] * _is_limited_root()), self.path, "build"]
        # As in Docker, a registry on this machine needs no TLS.
        options = ["--no-https"] * bool(re.match(r"docker://(localhost|127\.0\.0\.1)[:/]", reference))
        quick = ["--mksquashfs-args", "-comp gzip -Xcompression-level 1"] * (self.prefix == "APPTAINER")
        with tempfile.TemporaryDirectory() as folder:
            for command in (
                [*build, *options, "--disable-cache", "--fix-perms", "--sandbox", root := f"{folder}/root", reference],
                ["chmod", "-R", "a+rX", root],
                [*build, *quick, str(target), root],
            ):
                if subprocess.run(
                    command, env=host_env() | self.variables, stdout=2, preexec_fn=die_with_parent
                ).returncode:
                    raise StepError(f"The pull of {reference} failed. The cause is in the output above.")
        return target

    def version(self) -> str:
        return subprocess.run([self.path, "--version"], capture_output=True, text=True).stdout.strip()

    def push(self, path: Path, reference: str) -> None:
        """Call the program directly, since spython has no push."""
        command = [self.path, "push", str(path), reference]
        if subprocess.run(command, env=host_env() | self.variables, stdout=2).returncode:
            raise StepError(f"The push to {reference} failed. The cause is in the output above.")

    def labels(self, path: Path) -> dict[str, str]:
        with self._client() as client:
            found = client.inspect(str(path), quiet=True)
        if "attributes" not in found:
            raise InputError(f"{path} cannot be read as an image: {''.join(found['message']).strip()}")
        return dict(found["attributes"]["labels"])


def _await_image(path: Path, lines: Iterable[str], what: str) -> Path:
    try:
        for line in lines:
            print(redact(line), end="", file=sys.stderr, flush=True)
    except subprocess.CalledProcessError as error:
        status = error.returncode
        raise StepError(f"The {what} failed with status {status}. The cause is in the output above.") from None
    if not path.is_file():
        raise StepError(f"The {what} reported no failure, but made no image.")
    return path


def current_path(site: Site, name: str, flavor: str) -> Path:
    """Return the link to the image that new runs use."""
    return Path(site.image_dir).resolve() / f"{name}-{flavor}.sif"


def stored_path(site: Site, name: str, flavor: str, sha256: str) -> Path:
    return Path(site.image_dir).resolve() / "files" / f"{name}-{flavor}-{sha256[:16]}.sif"


@contextmanager
def staging(site: Site, label: str) -> Iterator[Path]:
    """Yield an empty folder. Its name is fixed, so that the next try removes the gigabytes that a killed one left."""
    path = ContainerCli.of(site).cache / f".{label}"
    with coordination.hold(path.with_name(f"{label}.lock")):
        remove(path)
        path.mkdir()
        try:
            yield path
        finally:
            remove(path)


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns]


def record_image(image: Image) -> Image:
    path = Path(image.path)
    with suppress(OSError):  # Someone else's folder can still be read.
        Notes(path.parent).write_note(path.name, {"stamp": _stamp(path), "image": image.model_dump()})
    return image


def recorded_image(path: Path) -> Image | None:
    """Return the record of this file if the file is unchanged, since hashing a ROCm image takes minutes."""
    path = path.resolve()
    noted = Notes(path.parent).read_note(path.name)
    if noted is None or not path.is_file() or noted["stamp"] != _stamp(path):
        return None
    return Image.model_validate(noted["image"] | {"path": str(path)})


def describe_image(site: Site, path: Path, name: str, flavor: str) -> Image:
    if image := recorded_image(path):
        return image.model_copy(update={"name": name, "flavor": flavor})
    labels = ContainerCli.of(site).labels(path)
    return record_image(
        Image(name=name, flavor=flavor, path=str(path.resolve()), sha256=hash_file(path), labels=labels)
    )


def store_image(site: Site, file: Path, name: str, flavor: str, sha256: str) -> Image:
    labels, target = ContainerCli.of(site).labels(file), stored_path(site, name, flavor, sha256)
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)
    return record_image(Image(name=name, flavor=flavor, path=str(target), sha256=sha256, labels=labels))


def make_current(site: Site, image: Image) -> Path:
    link = current_path(site, image.name, image.flavor)
    if link.resolve() == Path(image.path):
        return link
    if link.is_file() and not link.is_symlink():
        store_image(site, link, image.name, image.flavor, hash_file(link))
    partial = link.with_name(f".{link.name}.{os.getpid()}")
    partial.symlink_to(os.path.relpath(image.path, link.parent))
    partial.replace(link)
    return link
