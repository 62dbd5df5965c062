"""Secrets stay out of messages, logs, images and what Slurm stores with a job."""

import os

import pytest

from posttrain.images import registry
from posttrain.images.apptainer import ContainerCli
from posttrain.images.build import choose_base
from posttrain.images.flavors import catalogue
from posttrain.launch import slurm
from posttrain.launch.runtime import Runtime
from posttrain.plan.graph import SourceResolver
from posttrain.recipe.site import Site
from posttrain.redaction.secrets import SECRET_NAMES_VARIABLE, without_logins
from posttrain.store.spec import Image
from posttrain.utils.errors import InputError, StepError
from support.credentials_cases import LOGIN, host

__all__ = ["host"]  # These are fixtures, which pytest finds by name.


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o700)
    return str(path)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at 'https://me:p@ss@host/a' or http://token@host", "at 'https://***@host/a' or http://***@host"),
        ("at 'https://host/a?key=1&b=2'. Why?", "at 'https://host/a?***'. Why?"),
        ("at http://me:a/b#c@host/a", "at http://***@host/a"),
        ("docker://debian@sha256:0a, oras://host:5000/a@1 and me@host", None),
    ],
)
def test_only_logins_and_queries_are_hidden(text, shown):
    assert without_logins(text) == (shown or text)


def test_a_failing_hub_is_named_without_its_login(tmp_path, monkeypatch, host):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://{LOGIN}{host}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with pytest.raises(InputError, match=host) as failed:
        SourceResolver(tmp_path).resolve({("model", "acme/base", "main")})
    assert "hunter2" not in str(failed.value)


@pytest.mark.parametrize("scheme", ["oras", "docker"])
def test_a_reference_with_a_login_is_refused_without_it(scheme):
    with pytest.raises(InputError, match=r"registry\.example/image:v1 is no image reference") as refused:
        registry.ImageReference.parse(f"{scheme}://{LOGIN}registry.example/image:v1")
    assert "hunter2" not in str(refused.value)


def test_a_failing_registry_s_signed_address_is_not_shown(host):
    with pytest.raises(StepError, match="/storage") as failed:
        registry.fetch_manifest(registry.ImageReference.parse(f"oras://{host}/image:v1"))
    assert "hunter2" not in str(failed.value)


def test_a_build_s_output_loses_the_login_of_an_index(tmp_path, capsys):
    program = ContainerCli(
        script(tmp_path / "singularity", f"echo No answer from https://{LOGIN}index.example"), tmp_path
    )
    (tmp_path / "image.def").touch()
    with pytest.raises(StepError, match="made no image"):
        program.build(tmp_path, "image.def", [], portable=True)
    assert "No answer from https://***@index.example" in capsys.readouterr().err


@pytest.mark.parametrize("login", ["", LOGIN])
def test_a_debian_mirror_with_a_login_is_not_built_into_an_image(tmp_path, monkeypatch, login):
    mirror = f"http://{login}mirror.example/debian/"
    script(tmp_path / "mmdebstrap", "exit 1")
    script(tmp_path / "apt-get", f"echo {mirror}")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("posttrain.images.build._pinned", lambda text, notes: text)
    flavor = catalogue().flavors["cpu"]
    base = choose_base(flavor, None, tmp_path)
    assert (base.mirror, base.docker) == ((None, flavor.docker) if login else (mirror, None))


@pytest.mark.parametrize(
    "setting",
    [
        "env.HF_TOKEN=hunter2",
        "env.HF_TOKEN_2=hunter2",
        "env.OPENAI_KEY=hunter2",
        "env.HTTPS_PROXY=me:hunter2@proxy:8080",
        "exec_options=[--env=HF_TOKEN=hunter2]",
        f"env.HTTPS_PROXY=http://{LOGIN}proxy",
        "env.HTTPS_PROXY=http://me:hunter2/1@proxy",
        "env.HF_ENDPOINT=https://hunter2@mirror",
        f"registry={LOGIN}registry.example/images",
    ],
)
def test_a_site_that_would_write_a_secret_down_is_refused_without_it(project, setting):
    said = project.run(f"site.{setting}", expect=2, command="plan").err
    assert "secret" in said and "hunter2" not in said


def test_a_malformed_proxy_stops_only_the_commands_that_may_need_it(project, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hunter2#1@127.0.0.1:1")
    said = project.run(expect=2).err
    assert "HTTPS_PROXY holds no valid address" in said and "%23" in said and "hunter2" not in said
    assert "holds no run" in project("status").err


SECRETS = {
    "HTTPS_PROXY": f"http://{LOGIN}proxy",
    "PIP_INDEX_URL": f"https://{LOGIN}index",
    "HF_ENDPOINT": f"https://{LOGIN}mirror",
    **dict.fromkeys(("SINGULARITY_DOCKER_PASSWORD", "HF_TOKEN", "JUDGE_KEY", "OWN_API_KEY"), "hunter2"),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Give the names of the secrets that sbatch last saw."""
    script(tmp_path / "sbatch", f"env >{tmp_path}/env; echo 7")
    script(tmp_path / "squeue", "true")
    for name, value in (SECRETS | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    return lambda: {line.partition("=")[0] for line in (tmp_path / "env").read_text().splitlines() if "hunter2" in line}


@pytest.mark.parametrize(
    ("in_image", "judges", "pass_env", "needed"),
    [
        (True, [], [], set()),
        (True, ["JUDGE_KEY"], [], {"JUDGE_KEY", "HTTPS_PROXY"}),
        (True, [], ["OWN_*"], {"OWN_API_KEY"}),
        (False, [], [], {"JUDGE_KEY", "OWN_API_KEY"}),
    ],
)
def test_slurm_gets_only_the_secrets_that_a_job_needs(tmp_path, stored, in_image, judges, pass_env, needed):
    images = {"train": Image(name="train", flavor="cpu", path="train.sif", sha256="")} if in_image else {}
    runtime = Runtime(Site(name="test", pass_env=pass_env), images).with_secrets(judges)
    assert slurm.submit(tmp_path / "job.sbatch", [], runtime.withheld_variables()) == "7"
    assert stored() == needed


@pytest.mark.parametrize(
    ("base", "registry_password"), [("base.sif", set()), ("docker://host.example/a", {"SINGULARITY_DOCKER_PASSWORD"})]
)
def test_a_build_job_gets_only_the_logins_that_it_needs(project, stored, monkeypatch, base, registry_password):
    script(project.folder / "singularity", "true")
    (project.folder / "site.yaml").write_text("{extends: lumi, account: p, workdir: work, image_dir: images}")
    monkeypatch.setattr("posttrain.launch.slurm.polls", lambda: [])
    assert "as job 7" in project("image", "build", "train", "--site", "site.yaml", "--base", base).err
    assert stored() == {"HTTPS_PROXY", "PIP_INDEX_URL"} | registry_password


def test_steps_are_told_which_variable_holds_a_judge_s_key():
    assert (
        Runtime(Site(name="test")).with_secrets(["JUDGE"]).command(["serve"], None).env[SECRET_NAMES_VARIABLE]
        == "JUDGE"
    )
