"""These commands set up a site: `doctor` and the `image` group."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from posttrain.cli import common
from posttrain.images import apptainer
from posttrain.images.build import build, published_sif
from posttrain.images.flavors import catalogue, write_locks
from posttrain.images.registry import pull, push
from posttrain.launch import lookup
from posttrain.launch.doctor import PROBLEM, check_host, check_images
from posttrain.launch.submit import build_in_job
from posttrain.recipe.load import load_recipe
from posttrain.recipe.site import FLAVORS, IMAGES, Site
from posttrain.report.tables import table
from posttrain.store.spec import Image
from posttrain.utils.errors import InputError, StepError, suggest

TIMED_RECIPE = "9b"
image_app = Typer(help="Container images.", no_args_is_help=True)
ImageNames = Annotated[
    list[str] | None, Argument(metavar="[NAME]...", help="train, vllm or eval. Default: the site's.")
]
Tag = Annotated[str, Option(help="Such as v1. A pull also takes one image's sha256: digest.")]


def doctor(
    recipe: Annotated[
        str | None, Argument(metavar="[RECIPE]", help=f"Its longest rows are timed. Default: {TIMED_RECIPE}.")
    ] = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
    repeated: common.SetOption = None,
    joined: common.SetsOption = "",
    nodes: Annotated[int, Option(min=1, help="Of the job, on a Slurm site.")] = 2,
    no_job: Annotated[bool, Option("--no-job", help="Checks only what can be seen from here.")] = False,
    dev: common.DevOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Check that a site can run steps: first from here, then in one short job."""
    sets = common.assignments(repeated, joined)
    where = lookup.open_site(site, workdir, sets, account, flavor)
    timed = load_recipe(recipe, sets) if recipe else load_recipe(TIMED_RECIPE)
    findings = list(check_host(where, nodes))
    if not no_job and all(finding.verdict != PROBLEM for finding in findings):
        findings += check_images(where, nodes, dev, timed)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=1))
    else:
        common.output.print(table(["check", "verdict", ""], [list(asdict(each).values()) for each in findings]))
    if problems := [finding.check for finding in findings if finding.verdict == PROBLEM]:
        raise StepError(f"The site '{where.name}' is not ready: {', '.join(problems)}.")


def _open(site: str | None, account: str | None, flavor: str | None, registry: str | None = None) -> Site:
    return lookup.open_site(site, None, [], account, flavor, registry, needs=("image_dir",))


def _flavors(site: Site, names: list[str] | None, flavor: str | None) -> dict[str, str]:
    flavors = site.images
    for name in names or []:
        if name not in IMAGES:
            raise InputError(f"There is no image '{name}'. {suggest(name, IMAGES)}")
        if name not in flavors and flavor is None:
            raise InputError(f"The site '{site.name}' does without the {name} image. Give its flavour with FLAVOR=.")
    return {name: flavor or flavors[name] for name in names or flavors}


def _built_images(site: Site, names: list[str] | None, flavor: str | None) -> list[Image]:
    """Describe the built images. Any but `train` may be absent, unless it is named."""
    images = []
    for name, own in _flavors(site, names, flavor).items():
        if (path := apptainer.current_path(site, name, own)).is_file():
            images.append(apptainer.describe_image(site, path, name, own))
        elif names or name == "train":
            raise InputError(f"{path} is absent. Build it with `make image-{name} FLAVOR={own}`.")
    return images


@image_app.command("build")
def build_images(
    names: ImageNames = None,
    flavor: common.FlavorOption = None,
    base: Annotated[str | None, Option(help="A SIF, a root folder or a docker:// reference to build on.")] = None,
    here: Annotated[bool, Option("--here", help="Builds on this machine, also on a Slurm site.")] = False,
    site: common.SiteOption = None,
    account: common.AccountOption = None,
) -> None:
    """Build images into the site's image folder."""
    where = _open(site, account, flavor)
    flavors = _flavors(where, names, flavor)
    # A base that is missing is refused before the queue, and before any of the images is built.
    sifs = [published_sif(catalogue().flavors[own]) for own in flavors.values() if base is None]
    if where.cluster and not here:
        base = str(Path(base).resolve()) if base and Path(base).exists() else base
        options = [f"--{key}={value}" for key, value in (("flavor", flavor), ("base", base)) if value]
        build_in_job(where, [*flavors, *options], pulls=None in sifs or str(base).startswith("docker://"))
    for name, own in flavors.items():
        if here or not where.cluster:
            build(where, name, own, base)
        print(apptainer.current_path(where, name, own))


@image_app.command("push")
def push_images(
    tag: Tag,
    names: ImageNames = None,
    flavor: common.FlavorOption = None,
    registry: common.RegistryOption = None,
    site: common.SiteOption = None,
    account: common.AccountOption = None,
) -> None:
    """Push built images to a registry. A tag is never overwritten."""
    where = _open(site, account, flavor, registry)
    for image in push(where, _built_images(where, names, flavor), tag):
        print(image.reference)


@image_app.command("pull")
def pull_images(
    tag: Tag,
    names: ImageNames = None,
    flavor: common.FlavorOption = None,
    registry: common.RegistryOption = None,
    site: common.SiteOption = None,
    account: common.AccountOption = None,
) -> None:
    """Pull images from a registry, and make them those that new runs take."""
    where = _open(site, account, flavor, registry)
    if tag.startswith("sha256:") and len(names or []) != 1:
        raise InputError("A digest stands for one image. Name it, as in `posttrain image pull train --tag sha256:...`.")
    flavors = _flavors(where, names, flavor)
    pulled = pull(where, flavors, tag)
    for image in pulled:
        print(f"{apptainer.make_current(where, image)} is {image.reference}")
    for name in sorted(flavors.keys() - {image.name for image in pulled}):
        print(f"The tag has no {name} image, so that one stays as it was.")


@image_app.command()
def inspect(
    names: ImageNames = None,
    flavor: common.FlavorOption = None,
    site: common.SiteOption = None,
    account: common.AccountOption = None,
) -> None:
    """Print the images' checksums and labels, as JSON."""
    images = _built_images(_open(site, account, flavor), names, flavor)
    print(json.dumps({image.name: image.model_dump() for image in images}, indent=1))


@image_app.command()
def lock(flavor: common.FlavorOption = None) -> None:
    """Resolve every image's packages anew, and write the hashed locks. Needs a checkout and uv."""
    for name in [_open("local", None, flavor).images["train"]] if flavor else FLAVORS:
        for path in write_locks(name):
            print(path)
