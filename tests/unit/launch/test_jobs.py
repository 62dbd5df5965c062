"""Job scripts, smoke runs, `doctor` and the comparison of runs, as far as they need no Slurm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from posttrain.recipe.load import detect_site
from posttrain.report import status
from posttrain.store.jobs import JobFolder, JobState
from posttrain.utils import shipped
from support.files import ROOT

LUMI = ["--site", "lumi", "--account", "project_1"]


def scripts(project, *words):
    outcome = project("plan", *words, "--scripts", "out")
    assert outcome.status == 0, outcome.err
    return {path.stem.partition("-")[2]: path for path in sorted((project.folder / "out").iterdir())}


def options(script):
    lines = [line.removeprefix("#SBATCH --") for line in script.read_text().splitlines() if line.startswith("#SBATCH")]
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


ONE_GPU = "grpo={backend: trl, lora: true, resources: {nodes: 1, devices: 1}}"


def test_each_step_goes_to_the_partition_that_bills_it_least(project):
    found = scripts(project, "9b", *LUMI, "--set", "dpo.resources={nodes: 4, time: 1d6h}", "--set", ONE_GPU)
    asked = {
        name: [options(path).get(key) for key in ("partition", "nodes", "gpus-per-node")]
        for name, path in found.items()
    }
    assert asked["sft.prepare+eval.prepare-second"] == asked["merge.merge"] == ["small", "1", None]
    assert asked["base.eval+reasoning.gate"] == ["standard-g", "2", "8"]
    # On this one GPU, the evaluation would outlast the time limit, so it goes with the next stage.
    assert asked["grpo.train"] == ["small-g", "1", "1"] and asked["grpo.eval+safety.gate"] == ["standard-g", "2", "8"]
    assert asked["dpo.reference+dpo.gate"] == ["standard-g", "4", "8"]
    assert asked["merge.eval+export.release-card"] == ["standard-g", "1", "8"]
    assert options(found["dpo.reference+dpo.gate"])["time"] == "30:00:00"
    assert {options(path)["account"] for path in found.values()} == {"project_1"}


@pytest.mark.parametrize("words", [["2b", *LUMI], ["9b", *LUMI, "--smoke", "--dev"], ["2b", "--site", "example"]])
def test_rendered_jobs_pass_shellcheck(project, words):
    done = subprocess.run([Path(sys.prefix, "bin/shellcheck"), *scripts(project, *words).values()], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_a_lumi_job_gives_the_image_the_site_s_variables_and_none_of_the_shell_s(project):
    """The script itself runs, with a `singularity` that reports what it was given."""
    tools, workdir = project.folder / "tools", project.folder / "it's $(touch ran), é"
    tools.mkdir()
    (tools / "srun").write_text('#!/bin/bash\nwhile [[ $1 = --* ]]; do shift; done\nSLINGSHOT_VNIS=7 exec "$@"')
    report = "import json, os, sys; json.dump([dict(os.environ), sys.argv], open(os.environ['REPORT'], 'w'))"
    (tools / "singularity").write_text(f"#!{sys.executable}\n{report}")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
        text = "site.env.NOTE='a \"b\" `c` $d'"
        script = scripts(project, "2b", *LUMI, "--workdir", workdir, "--set", text)["base.eval+export.release-card"]
        (folder := workdir / "runs/2b/jobs" / script.stem).mkdir(parents=True)
        shell = dict.fromkeys(["NCCL_NET_GDR_LEVEL", "SINGULARITYENV_NCCL_NET_GDR_LEVEL", "PYTHONPATH"], "PHB")
        shell |= dict.fromkeys(["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], "0,1")
        slurm = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n", "SLURM_NODEID": "0", "REPORT": str(tools / "report")}
        subprocess.run(["bash", script], env=os.environ | shell | slurm, check=True)
    env, arguments = json.loads((tools / "report").read_text())
    inside = {name.removeprefix("SINGULARITYENV_"): value for name, value in env.items() if "SINGULARITYENV_" in name}
    assert "PHB" not in env.values() and "--cleanenv" in arguments and str(folder) in arguments
    assert (inside["FI_MR_CACHE_MONITOR"], inside["NCCL_SOCKET_IFNAME"]) == ("userfaultfd", "hsn0,hsn1,hsn2,hsn3")
    assert inside["GLOO_SOCKET_IFNAME"] == "hsn0"
    assert inside["RCCL_MSCCL_ENABLE"] == inside["RCCL_MSCCLPP_ENABLE"] == "0"
    assert [name for name in inside if "VISIBLE" in name] == ["ROCR_VISIBLE_DEVICES"]
    assert inside["SLINGSHOT_VNIS"] == "7" and inside["NOTE"] == 'a "b" `c` $d'
    assert inside["TRITON_CACHE_DIR"].startswith("/tmp/") and not Path(inside["TRITON_CACHE_DIR"]).exists()
    assert not list(project.folder.rglob("ran"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--set", "sft.resources.time=3d"], "standard-g allows 2d"),
        (["--set", "sft.resources.time=0m"], "not a length of time"),
        (["--set", "sft.resources.time=24"], "not a length of time"),
        (["--set", "sft.resources={devices: 4, nodes: 5}"], "small-g allows 4"),
        (["--set", "sft.resources.devices=9"], "a node has 8 GPUs"),
        (["--set", ONE_GPU, "--set", "grpo.lora=false"], "which have 64. It would fit with any of: `lora: true`"),
        (["--set", "site.slurm.whole.partition=big"], "needs its limits"),
        (["--set", "site.images.train=rocm5"], "Did you mean 'rocm"),
        (["--set", "site.env.NCCL_NET_GDR_LEVEL=PHB"], "both env and unset"),
        (["--account", "a\n#SBATCH --nodes=99"], "--account: account"),
        (["--workdir", "100%"], "'%' in its name"),
    ],
)
def test_plan_refuses_what_slurm_could_not_run(project, words, message):
    outcome = project("plan", "9b", *LUMI, "--scripts", "out", *words)
    assert outcome.status == 2 and message in outcome.err


def test_the_account_is_all_that_lumi_needs(project, monkeypatch):
    assert project("plan", "2b", "--site", "lumi").status == 0
    assert "needs your account" in project("run", "2b", "--site", "lumi").err
    monkeypatch.setenv("SBATCH_ACCOUNT", "project_2")
    assert "make image-train FLAVOR=rocm6" in project("run", "2b", "--site", "lumi").err
    assert json.loads(project("plan", "2b", "--site", "lumi", "--json").out)["workdir"].startswith(
        "/scratch/project_2/"
    )


def test_a_site_is_detected_by_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "SITES", tmp_path)
    (tmp_path / "there.yaml").write_text(f"detect: {tmp_path / 'sign'}")
    assert detect_site() == "local"
    (tmp_path / "sign").mkdir()
    assert detect_site() == "there"


def test_setup_loads_cray_python_where_python3_is_too_old(tmp_path):
    for name in ("python3", "python3.11", "python3.12", "python3.13"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1")
        (tmp_path / name).chmod(0o755)
    module = f'() {{ [ "$*" = "load cray-python" ] && PATH={Path(sys.executable).parent}:$PATH; }}'
    command, env = [ROOT / "ci/setup.sh", tmp_path / "venv", "--help"], {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    assert b"needs Python 3.11" in subprocess.run(command, env=env, capture_output=True).stderr
    subprocess.run(command, env=env | {"BASH_FUNC_module%%": module}, check=True, capture_output=True)
    assert (tmp_path / "venv/bin/pip").exists()


@pytest.mark.parametrize(
    ("state", "log", "cause"),
    [
        ("OUT_OF_MEMORY", "", "out of memory on the node"),
        ("ENDED", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "out of memory on the node"),
        ("FAILED", "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "out of GPU memory"),
        ("TIMEOUT", "", "time-out"),
        ("FAILED", "OSError: [Errno 122] Disk quota exceeded", "quota"),
        ("NODE_FAIL", "CANCELLED DUE TO TIME LIMIT\nJob 7, attempt 1, on n2", "a node failed"),
    ],
)
def test_a_failure_is_given_its_likely_cause(tmp_path, state, log, cause):
    (tmp_path / "job.log").write_text(log)
    assert cause in status.failure_cause(JobState(JobFolder(tmp_path), None, state))
