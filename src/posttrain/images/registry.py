"""Images are pushed and pulled as `REGISTRY/posttrain-NAME:TAG-FLAVOR`.

Manifests are read straight from the OCI registry, since Apptainer reports neither a tag's digest nor whether it exists.
"""

import base64
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from posttrain.images import apptainer
from posttrain.images.apptainer import ContainerCli
from posttrain.recipe.site import Site
from posttrain.store.spec import Image
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import hash_file, read_json

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
REPOSITORY = re.compile(r"[a-z0-9]+([._/-]+[a-z0-9]+)*")
HOST = re.compile(r"localhost(:\d+)?|[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+(:\d+)?|[A-Za-z0-9-]+:\d+")
DOCKER_HUB = "docker.io"
# Without these, a registry answers as if the tag did not exist.
MEDIA_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


@dataclass(frozen=True)
class ImageReference:
    scheme: str
    host: str
    repository: str
    version: str
    """The version is a tag or a digest."""

    @classmethod
    def parse(cls, text: str) -> "ImageReference":
        scheme, _, rest = text.partition("://")
        host, slash, path = rest.partition("/")
        if scheme == "docker" and not (slash and HOST.fullmatch(host)):
            host, path = DOCKER_HUB, rest if slash else f"library/{rest}"
        path, _, digest = path.partition("@")
        repository, _, tag = path.partition(":")
        version = DIGEST.fullmatch(digest) if digest else TAG.fullmatch(tag or "latest")
        if not (HOST.fullmatch(host) and REPOSITORY.fullmatch(repository) and version):
            raise InputError(
                f"{text} is no image reference. It needs a host, a path in lower case, "
                "and a digest or a tag of letters, digits, '_', '.' and '-'."
            )
        return cls(scheme, host, repository, version[0])

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.repository}{'@' if ':' in self.version else ':'}{self.version}"


@dataclass(frozen=True)
class RegistryManifest:
    pinned: ImageReference
    content: dict[str, Any]

    @property
    def sif_sha256(self) -> str:
        layers = self.content.get("layers", [])
        if len(layers) != 1 or "sif" not in layers[0]["mediaType"]:
            raise InputError(f"{self.pinned} is not a SIF image.")
        return str(layers[0]["digest"].removeprefix("sha256:"))


def _login(host: str) -> tuple[str, str] | None:
    """Return the user and password that `apptainer registry login` or a similar command has stored."""
    for prefix in ("APPTAINER", "SINGULARITY"):
        if password := os.environ.get(f"{prefix}_DOCKER_PASSWORD"):
            return os.environ.get(f"{prefix}_DOCKER_USERNAME", ""), password
    for name in (".apptainer/docker-config.json", ".singularity/docker-config.json", ".docker/config.json"):
        with suppress(OSError, ValueError, KeyError):
            logins = read_json(Path.home() / name)["auths"]
            entry = logins.get(host) or logins[f"https://index.{host}/v1/"]
            user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
            return user, password
    return None


def _get_with_login(client: httpx.Client, url: str, reference: ImageReference, actions: str) -> httpx.Response:
    answer = client.get(url)
    if answer.status_code != 401:
        return answer
    challenge, login = answer.headers.get("www-authenticate", ""), _login(reference.host)
    if not challenge.lower().startswith("bearer"):
        return client.get(url, auth=login)
    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    asked = {"service": fields.get("service", ""), "scope": f"repository:{reference.repository}:{actions}"}
    granted = client.get(fields["realm"], params=asked, auth=login)
    if granted.is_error:
        return granted
    token = granted.json().get("token") or granted.json().get("access_token")
    return client.get(url, headers={"Authorization": f"Bearer {token}"})


def _get(reference: ImageReference, path: str, actions: str = "pull") -> httpx.Response | None:
    """Fetch a JSON document of the reference's repository, or return None if the registry says that there is none."""
    loopback = reference.host.partition(":")[0] in ("localhost", "127.0.0.1")
    host = f"index.{DOCKER_HUB}" if reference.host == DOCKER_HUB else reference.host
    url = f"{'http' if loopback else 'https'}://{host}/v2/{reference.repository}/{path}"
    try:
        options: dict[str, Any] = {
            "headers": {"Accept": ", ".join(MEDIA_TYPES)},
            "timeout": 30,
            "follow_redirects": True,
        }
        with httpx.Client(trust_env=not loopback, **options) as client:
            answer = _get_with_login(client, url, reference, actions)
        if answer.status_code == 404:
            return None
        if answer.status_code in (401, 403):
            raise InputError(f"Access to {reference} was refused. Use singularity's or apptainer's `registry login`.")
        answer.raise_for_status().json()
    except (httpx.HTTPError, ValueError, KeyError) as error:
        raise StepError(f"The registry {reference.host} gave no answer about {reference}: {error}") from None
    return answer


def fetch_workdir(reference: ImageReference) -> str | None:
    """Return the WORKDIR of a Docker image, or of its variant for x86-64."""

    def fetch(path: str) -> Any:
        return answer.json() if (answer := _get(reference, path)) else {}

    manifest = fetch(f"manifests/{reference.version}")
    variants = (
        each for each in manifest.get("manifests", []) if each.get("platform", {}).get("architecture") == "amd64"
    )
    if variant := next(variants, None):
        manifest = fetch(f"manifests/{variant['digest']}")
    config = fetch(f"blobs/{manifest['config']['digest']}") if "config" in manifest else {}
    return (config.get("config") or {}).get("WorkingDir") or None


def fetch_manifest(reference: ImageReference, actions: str = "pull") -> RegistryManifest | None:
    """Return None only if the registry says that there is no such image."""
    if (answer := _get(reference, f"manifests/{reference.version}", actions)) is None:
        return None
    digest = f"sha256:{hashlib.sha256(answer.content).hexdigest()}"
    if DIGEST.fullmatch(reference.version) and digest != reference.version:
        raise StepError(f"{reference.host} answered for {reference} with something else ({digest}).")
    return RegistryManifest(
        ImageReference(reference.scheme, reference.host, reference.repository, digest), answer.json()
    )


def _reference(site: Site, name: str, flavor: str, tag: str) -> ImageReference:
    if site.registry is None:
        raise InputError("No registry is named. Give REGISTRY=HOST/PATH, --registry, or `registry` in the site file.")
    version = f"@{tag}" if DIGEST.fullmatch(tag) else f":{tag}-{flavor}"
    return ImageReference.parse(f"oras://{site.registry.removeprefix('oras://').rstrip('/')}/posttrain-{name}{version}")


def push(site: Site, images: list[Image], tag: str) -> list[Image]:
    """Push the images that the registry lacks. If a tag holds a different image, nothing is pushed."""
    if DIGEST.fullmatch(tag):
        raise InputError("A push needs a tag. The registry makes the digest.")
    targets = [(image, _reference(site, image.name, image.flavor, tag)) for image in images]
    held = {reference: fetch_manifest(reference, "pull,push") for _, reference in targets}
    for image, reference in targets:
        if (remote := held[reference]) and remote.sif_sha256 != image.sha256:
            raise InputError(f"{reference} already holds another image, which runs may rely on. Choose a new tag.")
    pushed = []
    for image, reference in targets:
        if held[reference] is None:
            ContainerCli.of(site).push(Path(image.path), str(reference))
        remote = fetch_manifest(reference, "pull,push")
        if remote is None or remote.sif_sha256 != image.sha256:
            raise StepError(f"After the push, {reference} does not hold the image with checksum {image.sha256}.")
        pushed.append(apptainer.record_image(image.model_copy(update={"reference": str(remote.pinned)})))
    return pushed


def pull(site: Site, flavors: dict[str, str], tag: str) -> list[Image]:
    """Pull the images that the tag has. Raise InputError if it lacks `train`, or the only image asked for."""
    references = {name: _reference(site, name, flavor, tag) for name, flavor in flavors.items()}
    found = {name: fetch_manifest(reference) for name, reference in references.items()}
    needed = "train" if "train" in found else next(iter(found))
    if found[needed] is None:
        raise InputError(f"The registry has no {references[needed]}. Check the tag and the flavour.")
    return [_fetch(site, name, flavors[name], remote) for name, remote in found.items() if remote]


def pull_recorded(site: Site, image: Image) -> Image:
    """Return the image that a run's lock names, and pull it if it is not here."""
    if kept := apptainer.recorded_image(apptainer.stored_path(site, image.name, image.flavor, image.sha256)):
        return kept
    if image.reference is None or (remote := fetch_manifest(ImageReference.parse(image.reference))) is None:
        raise InputError(f"The run's {image.name} image is neither here nor in a registry that it names. Give TAG=.")
    return _fetch(site, image.name, image.flavor, remote)


def _fetch(site: Site, name: str, flavor: str, remote: RegistryManifest) -> Image:
    target = apptainer.stored_path(site, name, flavor, remote.sif_sha256)
    image = apptainer.recorded_image(target)
    if image is None:
        with apptainer.staging(site, f"pull-{name}-{flavor}") as temporary:
            file = ContainerCli.of(site).pull(str(remote.pinned), temporary / "image.sif")
            if (sha256 := hash_file(file)) != remote.sif_sha256:
                raise StepError(f"{remote.pinned} arrived with checksum {sha256}, not {remote.sif_sha256}. Pull again.")
            if (actual := ContainerCli.of(site).labels(file).get("posttrain.flavor")) != flavor:
                raise InputError(f"{remote.pinned} has the flavour {actual}, not {flavor}. Give FLAVOR={actual}.")
            image = apptainer.store_image(site, file, name, flavor, sha256)
    return apptainer.record_image(image.model_copy(update={"reference": str(remote.pinned)}))
