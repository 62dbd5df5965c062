"""A `Runtime` builds the commands that run steps, either in this Python or in the site's images."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from posttrain.distributed.visible import DRIVERS
from posttrain.images import apptainer
from posttrain.images.apptainer import ContainerCli, host_env, mount_option
from posttrain.plan.graph import needs_vllm_image
from posttrain.recipe.schema import Recipe
from posttrain.recipe.site import Site
from posttrain.recipe.stages import STAGE_KINDS
from posttrain.redaction import streams
from posttrain.redaction.secrets import SECRET_NAMES_VARIABLE, secret_names
from posttrain.store.kinds import kind_of
from posttrain.store.runs import Run
from posttrain.store.spec import Image, Spec, Step
from posttrain.utils import shipped
from posttrain.utils.errors import InputError, error_for

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
NETWORK = ("HF_ENDPOINT", "HF_HUB_DISABLE", "HF_HUB_DOWNLOAD", "HF_HUB_ETAG", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
# Only building and fetching use these logins of registries, package indexes, the Hub and proxies.
FOR_DOWNLOADS = re.compile(r"(APPTAINER|SINGULARITY|DOCKER|REGISTRY|PIP|UV|CONDA|HF)_.*|.*_PROXY", re.IGNORECASE)
CODE_IN_IMAGE = "/opt/posttrain/src/posttrain"


@dataclass(frozen=True)
class ProcessCommand:
    arguments: list[str]
    env: dict[str, str]

    def exec(self) -> NoReturn:
        """Replace this process with the command."""
        streams.release()
        os.execvpe(self.arguments[0], self.arguments, self.env)


@dataclass(frozen=True)
class Runtime:
    site: Site
    images: dict[str, Image] = field(default_factory=dict)
    """This is empty where steps run natively."""
    dev: bool = False
    secret_variables: tuple[str, ...] = ()

    def image_for(self, step: Step) -> Image | None:
        name = _usual_image(step)
        if step.needs.vllm_image and not (name == "eval" and name in self.images):
            name = "vllm"
        return self.images.get(name) or self.images.get("train")

    @property
    def default_eval_engine(self) -> str:
        """Return the engine of a recipe that names none. On a CPU, vLLM is no faster."""
        if image := self.images.get("eval"):
            return "transformers" if image.flavor == "cpu" else "vllm"
        return "vllm" if not self.images and any(map(Path.exists, DRIVERS)) and find_spec("vllm") else "transformers"

    @property
    def lacks_eval_image(self) -> bool:
        """Return whether the eval image is missing on a GPU, where it would bring vLLM."""
        return "eval" not in self.images and any(image.flavor != "cpu" for image in self.images.values())

    def missing_requirement(self, steps: Iterable[Step]) -> str | None:
        """Return a message that says what must be built or installed before these steps can run."""
        steps = list(steps)
        if (boxed := next((step for step in steps if step.needs.sandboxes), None)) and not self._has_runtime:
            return (
                f"{boxed.name} needs Apptainer or Singularity for its sandboxes. `ci/install-apptainer.sh` installs it."
            )
        need_vllm = [step for step in steps if step.needs.vllm_image]
        # The vllm image also serves the steps that evaluate, so those come last.
        for step in sorted(need_vllm, key=lambda step: _usual_image(step) == "eval"):
            image, instead = self.image_for(step), _advice_without_vllm(need_vllm) if _sets_without_vllm(step) else ""
            if image and (image.name == "train" or not Path(image.path).is_file()):
                name = "eval" if _usual_image(step) == "eval" else "vllm"
                return f"{step.name} needs the {name} image. Build it with `make image-{name}`, or pull it.{instead}"
            if not image and step.needs.verl and not find_spec("verl"):
                return f"{step.name} needs veRL. Install the `verl` extra, or use a site with images.{instead}"
        return None

    @property
    def _has_runtime(self) -> bool:
        return bool(shutil.which(ContainerCli.of(self.site, required=False).path))

    def has_megatron(self, step: Step) -> bool:
        """Look for Megatron-Core. An image that is not built yet will have it."""
        if image := self.image_for(step):
            return not image.labels or "megatron-core-" in image.labels.get("posttrain.versions", "")
        return find_spec("megatron") is not None

    def spec(self, step: Step, run: Run) -> Spec:
        workdir = str(run.store.workdir)
        return Spec(step=step, workdir=workdir, run=run.name, image=self.image_for(step), dev=self.dev)

    def with_secrets(self, names: Iterable[str]) -> "Runtime":
        """Return a runtime that passes these variables into the images. A job script holds only their names."""
        keys = tuple(dict.fromkeys([*self.secret_variables, *names]))
        passed = list(dict.fromkeys([*self.site.pass_env, *keys]))
        return replace(self, site=self.site.model_copy(update={"pass_env": passed}), secret_variables=keys)

    def writing_beside(self, out: Path) -> "Runtime":
        """Let an image write beside `out`, where a result is written before it is renamed."""
        place = next(parent for parent in out.parents if parent.exists())
        if any(place.is_relative_to(top) for top in self.site.binds):
            return self
        return replace(self, site=self.site.model_copy(update={"binds": [*self.site.binds, str(place)]}))

    def _passes(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.site.pass_env)

    def withheld_variables(self) -> list[str]:
        """List the variables whose secrets no job needs. Slurm would store them with the job."""

        def is_needed(name: str) -> bool:
            # A judge may lie behind the proxy. Outside an image, a user's reward can read any key of its own.
            for_judge = bool(self.secret_variables) and name.upper().endswith("_PROXY")
            return self._passes(name) or for_judge or not (self.images or FOR_DOWNLOADS.fullmatch(name))

        return [name for name in secret_names(os.environ) if not is_needed(name)]

    def exec_command(
        self,
        command: str,
        request: dict[str, Any],
        reads: Iterable[str],
        online: bool = False,
        sandboxes: bool = False,
        image: str = "train",
    ) -> NoReturn:
        """Replace this process with a command of `posttrain.steps`, which then has this terminal."""
        self.command([command, json.dumps(request)], self.images.get(image), reads, online, sandboxes).exec()

    def run_command(self, command: str, request: dict[str, Any], reads: Iterable[str]) -> NoReturn:
        """Do the same for a request that may be too long for a command line, and exit with the command's status."""
        ready = self.command([command], self.images.get("train"), reads)
        sys.exit(subprocess.run(ready.arguments, env=ready.env, input=json.dumps(request), text=True).returncode)

    @property
    def prefix(self) -> str:
        """Return the prefix that makes the container runtime carry a variable into an image."""
        return f"{ContainerCli.of(self.site, required=False).prefix}ENV_" if self.images else ""

    def variables(self, online: bool = False) -> dict[str, str]:
        """Return the variables that steps get. They go in the environment, since others can read a command line."""
        declared = " ".join([*os.environ.get(SECRET_NAMES_VARIABLE, "").split(), *self.secret_variables])
        own = self.site.env | ({} if online else OFFLINE) | ({SECRET_NAMES_VARIABLE: declared} if declared else {})
        if not self.images:
            return own
        inside = {"XDG_CACHE_HOME": f"{self.site.workdir}/cache"} | (_network_variables() if online else {}) | own
        program = ContainerCli.of(self.site, required=False)
        return program.variables | {self.prefix + name: value for name, value in inside.items()}

    def arguments(self, words: list[str], image: Image | None, reads: Iterable[str] = ()) -> list[str]:
        """Return the command line of `posttrain.steps`, with the work folder writable and `reads` readable."""
        if image is None:
            return [sys.executable, "-P", "-m", "posttrain.steps", *words]
        covered = any(Path(self.site.workdir).is_relative_to(top) for top in self.site.binds)
        writable = self.site.binds + ([] if covered else [self.site.workdir])
        outside = sorted({path for path in reads if not any(Path(path).is_relative_to(top) for top in writable)})
        # A folder goes before what lies in it, which it would otherwise hide.
        mounts = [mount_option(path, path, *["ro"] * (path in outside)) for path in sorted([*writable, *outside])]
        mounts += [mount_option(str(shipped.PACKAGE), CODE_IN_IMAGE, "ro")] if self.dev else []
        options = ["--cleanenv", "--no-eval", "--no-home", "--no-mount", "cwd", "--pwd", "/", *self.site.exec_options]
        options += [word for mount in mounts for word in ("--mount", mount)]
        # With -I, Python ignores the user's site packages and PYTHONPATH.
        python = ["/opt/venv/bin/python", "-I", "-m", "posttrain.steps"]
        return [
            ContainerCli.of(self.site, required=False).path,
            "--quiet",
            "exec",
            *options,
            image.path,
            *python,
            *words,
        ]

    def sandbox_server(self, needed: bool = True) -> list[str]:
        """Return the words that run a command under a sandbox server. That runs on the host, outside any image."""
        site = json.dumps(self.site.dump(include={"name", "runtime", "image_dir", "sandboxes"}))
        return [sys.executable, "-P", "-m", "posttrain.launch.sandbox_server", site] if needed else []

    def command(
        self,
        words: list[str],
        image: Image | None,
        reads: Iterable[str] = (),
        online: bool = False,
        sandboxes: bool = False,
    ) -> ProcessCommand:
        """Return the command line and environment with which to run `posttrain.steps` on this machine."""
        env = {name: value for name, value in host_env().items() if name not in self.site.unset}
        if image:
            ContainerCli.of(self.site)
            Path(self.site.workdir, "cache").mkdir(parents=True, exist_ok=True)
            if missing := [path for path in self.site.binds if not Path(path).exists()]:
                raise InputError(f"The site '{self.site.name}' binds {missing[0]}, which does not exist.")
            env |= {self.prefix + name: env[name] for name in env if self._passes(name)}
            reads = [*reads, *(_certificates().values() if online else [])]
        return ProcessCommand(
            [*self.sandbox_server(sandboxes), *self.arguments(words, image, reads)], env | self.variables(online)
        )

    def query(
        self, words: list[str], image: Image | None, request: str, reads: Iterable[str] = (), online: bool = False
    ) -> str:
        """Run a short command and return its output, or raise the error that it reported."""
        command = self.command(words, image, reads, online)
        done = subprocess.run(command.arguments, env=command.env, input=request, capture_output=True, text=True)
        if done.returncode == 0:
            return done.stdout
        _, marker, message = f"\n{done.stderr}".rpartition("\nError: ")
        if marker:
            raise error_for(done.returncode, message.strip())
        last = "\n  ".join(done.stderr.splitlines()[-4:])
        where = f"The image {image.path}" if image else "The local install"
        raise InputError(f"{where} cannot run this posttrain's steps. Build or install it again. It said:\n  {last}")


def _usual_image(step: Step) -> str:
    image = kind_of(step.kind).image
    return str(step.settings["image"]) if image == "from settings" else image


def _sets_without_vllm(step: Step) -> list[str]:
    """List the settings with which a training step needs neither veRL nor vLLM. A served judge needs vLLM anyway."""
    if step.kind not in STAGE_KINDS or step.needs.judge_devices:
        return []
    names_vllm = step.settings["stage"].get("engine") == "vllm"
    changes = ["backend=trl"] * step.needs.verl + ["engine=transformers"] * names_vllm
    return [f"--set {step.stage}.{change}" for change in changes]


def _advice_without_vllm(steps: list[Step]) -> str:
    sets = " ".join(each for step in steps for each in _sets_without_vllm(step))
    return f" `{sets}` does without, but samples more slowly. `plan` estimates it, and says whether it fits."


def _has_local_install() -> bool:
    return all(find_spec(name) for name in ("torch", "trl", "lm_eval", "peft", "math_verify"))


def image_names(recipe: Recipe) -> tuple[str, ...]:
    """Name the images that a run records, which leaves out the vllm image if the run has no use for it."""
    return ("train", "eval", "vllm") if needs_vllm_image(recipe) else ("train", "eval")


def open_runtime(site: Site, dev: bool = False, names: Iterable[str] = ("train", "eval")) -> Runtime:
    """Return the site's runtime, with those of the named images that have been built."""
    if site.container != "always" and _has_local_install():
        return Runtime(site, dev=dev)
    present = _built_images(site, names)
    if site.container != "never" and "train" in present:
        images = {name: apptainer.describe_image(site, path, name, site.images[name]) for name, path in present.items()}
        return Runtime(site, images, dev)
    install, flavor = "install the `local` extra (`make setup`)", site.images["train"]
    build = f"build {apptainer.current_path(site, 'train', flavor)} with `make image-train FLAVOR={flavor}`, or pull it"
    fix = {"always": build, "never": install, "auto": f"{install}, or {build}"}[site.container]
    raise InputError(f"The site '{site.name}' has nothing to run steps with: {fix}.")


def expected_runtime(site: Site, dev: bool = False, names: Iterable[str] = ("train", "eval")) -> Runtime:
    """Return the runtime that a run would use, without reading an image. Required images need not exist yet."""
    if site.container == "never" or (site.container == "auto" and _has_local_install()):
        return Runtime(site, dev=dev)
    required = [name for name in names if name != "eval" and name in site.images]
    paths = {name: apptainer.current_path(site, name, site.images[name]) for name in required} | _built_images(
        site, names
    )
    images = {
        name: apptainer.recorded_image(path) or Image(name=name, flavor=site.images[name], path=str(path), sha256="")
        for name, path in paths.items()
    }
    return Runtime(site, images, dev)


def _built_images(site: Site, names: Iterable[str]) -> dict[str, Path]:
    paths = {name: apptainer.current_path(site, name, flavor) for name, flavor in site.images.items()}
    return {name: paths[name] for name in names if name in paths and paths[name].is_file()}


def _certificates() -> dict[str, str]:
    return {name: os.environ[name] for name in CERTIFICATES if Path(os.environ.get(name, "")).is_file()}


def _network_variables() -> dict[str, str]:
    from huggingface_hub import get_token

    passed = {name: value for name, value in os.environ.items() if name.upper().startswith(NETWORK)}
    return passed | _certificates() | ({"HF_TOKEN": token} if (token := get_token()) else {})
