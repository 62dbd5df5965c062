"""Fetch and build the images of agents' tasks. They are kept once for all runs, each named by what it was made from."""

import json
import os
import re
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from typing import Any

from posttrain.images.apptainer import ContainerCli, host_env, staging
from posttrain.recipe.site import Site
from posttrain.store.coordination import Notes
from posttrain.store.sandboxes import BUILD_FOLDER, IMAGE_FOLDER
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import hash_file, hash_json

DEFINITION = f"""Bootstrap: localimage
From: base
%files
    context {BUILD_FOLDER}
%post
    for file in /.singularity.d/env/10-*.sh; do [ ! -e "$file" ] || . "$file"; done
    bash -e {BUILD_FOLDER}/script && rm -rf {BUILD_FOLDER}
"""
Record = dict[str, Any]
"""An image's record has its `file`, its `size`, its own `workdir` and the `reference` that pins it."""


class TaskImages:
    def __init__(self, site: Site) -> None:
        self.site, self.program = site, ContainerCli.of(site)

    @cached_property
    def folder(self) -> Path:
        return Path(self.site.image_dir).resolve() / IMAGE_FOLDER

    def path(self, file: str) -> Path:
        return self.folder / Path(file).name

    def provide(self, sandbox: Path, name: str, build: str | None) -> Record | str:
        """Return an image's record, or why it cannot be had. With `build`, the sandbox holds a `context`."""
        if isinstance(base := self._copied(Path(name)) if name.endswith(".sif") else self._pulled(name), str):
            return base
        if build is None:
            return base
        with staging(self.site, "task-image") as folder:
            if record := self._known(key := [base["file"], build]):
                return record
            if self.program.prefix == "SINGULARITY" and os.geteuid() and not shutil.which("proot"):
                raise InputError(
                    "A task's Dockerfile needs PRoot to be built. On LUMI, run `module load CrayEnv PRoot`."
                )
            (folder / "base").symlink_to(self.path(base["file"]))
            shutil.copytree(sandbox / "context", folder / "context")
            (folder / "image.def").write_text(DEFINITION)
            try:
                return self._keep(key, self.program.build(folder, "image.def", [], portable=True), base)
            except StepError:
                return "its Dockerfile could not be built. The output is in the run's fetcher log"

    def _copied(self, path: Path) -> Record | str:
        if not path.is_file():
            return f"its image {path} does not exist"
        checksum = hash_file(path)
        with staging(self.site, "task-image") as folder:
            if known := self._known(checksum):
                return known
            origin = {"reference": None, "workdir": self._workdir(path)}
            return self._keep(checksum, Path(shutil.copy(path, folder)), origin)

    def _pulled(self, name: str) -> Record | str:
        from posttrain.images.registry import DIGEST, ImageReference, fetch_manifest, fetch_workdir

        try:
            reference = ImageReference.parse(name if "://" in name else f"docker://{name}")
            if not DIGEST.fullmatch(reference.version):
                if (found := fetch_manifest(reference)) is None:
                    return f"the registry has no image {name}"
                reference = found.pinned
        except InputError as error:  # Docker Hub also refuses access to a repository that does not exist.
            return str(error).removesuffix(".")
        with staging(self.site, "task-image") as folder:
            if known := self._known(pinned := str(reference)):
                return known
            origin = {"reference": pinned, "workdir": fetch_workdir(reference)}
            return self._keep(pinned, self.program.pull_readable(pinned, folder / "image.sif"), origin)

    def _known(self, key: Any) -> Record | None:
        record = Notes(self.folder).read_note(hash_json(key)[:32])
        return record if record and self.path(record["file"]).is_file() else None

    def _keep(self, key: Any, file: Path, origin: Record) -> Record:
        record: Record = origin | {"file": f"{hash_json(key)[:32]}.sif", "size": file.stat().st_size}
        self.folder.mkdir(parents=True, exist_ok=True)
        file.replace(self.path(record["file"]))
        Notes(self.folder).write_note(hash_json(key)[:32], record)
        return record

    def _workdir(self, file: Path) -> str | None:
        """Return Docker's WORKDIR, which a SIF holds only in a copy of the image's config."""

        def sif(*words: str) -> str:
            command, env = [self.program.path, "sif", *words, str(file)], host_env() | self.program.variables
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout

        configs = (
            json.loads(sif("dump", id)) for id in re.findall(r"^(\d+) .*JSON\.Generic", sif("list"), re.MULTILINE)
        )
        return next(filter(None, (config.get("WorkingDir") for config in configs)), None)
