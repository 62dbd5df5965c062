import html
import json
import os
import shlex
import signal
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from huggingface_hub import ModelCard

from posttrain import api
from posttrain.launch import slurm
from posttrain.recipe.site import IMAGES
from support.commands import make, set_options, wait_for
from support.faults import OUTAGE, Hold, Launched, outage
from support.files import ROOT, read_rows
from support.messages import user
from support.serving import serving
from support.tensors import same_weights

HELD = "site.slurm.options=[--hold]"
ENDLESS = ["dpo=null", "grpo=null", "sft={steps: 100000, save_every: 100000, callback: slow.py}"]


def up_to_training(cluster, *sets):
    """Keys do not depend on the site, so the steps before training need not wait in the queue."""
    cluster.project.run(*sets, "sft.steps=1", options=["--until", "sft"])


def checkpoints(cluster):
    return sorted(int(path.name.split("-")[1]) for path in cluster.work("sft.train").glob("scratch/checkpoint-*"))


def updates(metrics):
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def first_timing(metrics):
    """A stage that resumes keeps the first update's timings. One that starts over measures them again."""
    line = json.loads(metrics.read_text().partition("\n")[0])
    return line["seconds"], line["tokens_per_second"]


def wait_until_training(job_folder, attempt, metrics):
    """Return once this attempt of the job, counted from 0, has trained beyond all that the earlier ones recorded."""
    wait_for((job_folder / f"seconds-{attempt}").exists, 600, 0.5)
    recorded = updates(metrics)
    wait_for(lambda: updates(metrics) > recorded + 2, 600, 0.5)


@pytest.mark.parametrize("smoke", [[], ["--smoke"]])
@pytest.mark.parametrize(("model", "jobs"), [("2b", 2), ("9b", 4)])
def test_slurm_with_lumi_s_limits_accepts_the_real_recipes(cluster, model, jobs, smoke):
    assert cluster.project("plan", model, "--site", "lumi", "--account", "p", "--scripts", "out", *smoke).status == 0
    scripts = list(Path("out").iterdir())
    assert len(scripts) == (1 if smoke else jobs)
    for script in scripts:
        cluster("sbatch", "--test-only", script)


def test_nothing_is_submitted_if_a_late_job_or_a_sample_of_the_data_would_fail(cluster):
    assert "Slurm would refuse the job for dpo.reference" in cluster.run("dpo.resources.nodes=3", expect=2).err
    assert "grpo.prepare: " in cluster.run("grpo.max_length=8", expect=2).err
    assert cluster.project.status()["jobs"] == []


def test_no_job_is_submitted_twice_and_cancel_stops_the_chain(cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")
    cluster.run(HELD, options=["--until", "sft"])
    first = cluster.project.status()["jobs"]
    assert cluster.project.status()["state"] == "queued" and "is held" in cluster.step("sft.train")["detail"]
    # As if the command had been killed between submitting a job and noting its id.
    last = sorted(cluster.project.run_folder.glob("jobs/*/job.json"))[-1]
    last.write_text(json.dumps(json.loads(last.read_text()) | {"id": None}))
    cluster.run_without_submitting(HELD, options=["--until", "sft"])

    cluster.run(HELD)
    jobs = cluster.project.status()["jobs"]
    names = [job["name"] for job in jobs]
    assert jobs[: len(first)] == first and len(set(names)) == len(names) and names[-1].endswith("+export.card")
    for before, job in pairwise(jobs):
        assert f"afterok:{before['id']}" in cluster("squeue", "-h", "-j", job["id"], "-o", "%E")
    cluster.run_without_submitting(HELD, "name=twin", options=["--until", "grpo"])
    assert "Name the run to cancel. These have jobs: small." in cluster.project("cancel").err
    assert "keep the image and resources" in cluster.run(HELD, "sft.resources.time=1h").err
    assert "posttrain cancel small" in cluster.run(HELD, "sft.steps=3", expect=2).err
    assert "posttrain cancel small" in cluster.run(HELD, options=["--rerun", "sft"], expect=2).err

    assert f"Cancelled {len(jobs)} jobs" in make("cancel", "RUN=small", f"SITE={cluster.site}").stdout
    status = cluster.project.status()
    assert status["state"] == "cancelled" and {job["state"] for job in status["jobs"]} == {"CANCELLED"}


def test_a_sweep_s_trials_are_jobs_side_by_side_and_the_choice_waits_for_all(cluster):
    sets = ["dpo=null", "grpo=null", "sft.sweep.learning_rate=[1e-7, 3e-3]", "site.images.eval=null"]
    cluster.run(*sets, HELD)
    jobs = {job["name"]: job["id"] for job in cluster.project.status()["jobs"]}

    def waits_for(name):
        listed = cluster("squeue", "-h", "-j", jobs[name], "-o", "%E")
        return {other for other, id in jobs.items() if f"afterok:{id}(" in listed}

    assert "base.eval" in waits_for("sft~1.train") and waits_for("sft~1.train") == waits_for("sft~2.train")
    assert waits_for("sft.choose+export.card") == {"sft~1.train", "sft~2.train"}
    later = [*sets, "name=more", "stages.merge={of: [sft@1, sft]}"]
    assert "without keeping a checkpoint" in cluster.run(*later, HELD, expect=2).err
    cluster.project("cancel", "small")


def test_a_failed_gate_cancels_the_rest(cluster):
    unreachable = "eval.tasks.copy.min=1"
    cluster.project.run(options=["--until", "sft"])
    longer = "grpo.resources.time=30h"  # This stage has a job of its own.
    assert "The gate after sft stopped the run" in cluster.run(unreachable, longer, options=["--wait"], expect=3).err
    status = cluster.project.status()
    assert status["state"] == "stopped by a gate"
    jobs = [(job["name"], job["state"]) for job in status["jobs"][1:]]
    assert jobs == [("sft.gate+dpo.gate", "FAILED"), ("grpo.train+export.card", "CANCELLED")]
    assert cluster.step("dpo.train")["state"] == "cancelled"
    with pytest.raises(api.GateError):
        api.open_run("small", site=cluster.site).wait()
    assert "Jobs: 1 completed, 1 failed, 1 cancelled." in cluster.project("status", "small").out
    cluster.run_without_submitting(unreachable, expect=3)
    cluster("scontrol", "requeuehold", status["jobs"][1]["id"])
    assert "Cancelled 1 jobs" in cluster.project("cancel", "small").out
    assert "dpo.reference" in cluster.run(unreachable, HELD, options=["--override", "sft"]).err


def test_a_variant_does_not_wait_for_a_job_whose_shared_steps_are_done(cluster):
    cluster.project.run("grpo=null", options=["--until", "base"])
    cluster.run(HELD, "grpo=null")
    *_, training = cluster.project.status()["jobs"]
    # This computes the first stage, as the held job would have by the time that it trains the second.
    cluster.project.run("name=first", "grpo=null", options=["--until", "sft"])
    cluster.run(HELD, "name=variant", "grpo=null", "dpo.max_length=99")
    jobs = json.loads(cluster.project("status", "variant", "--json").out)["jobs"]
    waits = "".join(cluster("squeue", "-h", "-j", job["id"], "-o", "%E") for job in jobs)
    assert training["name"] == "sft.train+export.card" and jobs and f"afterok:{training['id']}(" not in waits


def test_an_evaluation_on_its_training_s_two_nodes_gives_the_scores_of_one_process(cluster):
    sets = ["dpo=null", "grpo=null", "eval.tasks.copy.max_new_tokens=8", "site.images.eval=null"]
    cluster.project.run(*sets, options=["--until", "sft"])
    alone = cluster.project.stored("sft/eval.json")
    # At this speed, `plan` expects the evaluation to take long enough for a second node.
    sets += ["sft.resources.nodes=2", "site.slurm.node.gpu_tflops=1e-8"]
    cluster.run(*sets, options=["--rerun", "base.eval", "--rerun", "sft", "--wait"])
    assert [job["name"] for job in cluster.project.status()["jobs"]] == ["base.eval+export.card"]
    for stage in ("base", "sft"):
        (step,) = [step for step in cluster.project.status()["steps"] if step["name"] == f"{stage}.eval"]
        manifest = json.loads(Path(step["log"]).with_name("manifest.json").read_text())
        assert manifest["result"]["devices"] == manifest["environment"]["nodes"] == 2
    assert cluster.project.stored("sft/eval.json") == alone


def test_a_server_s_job_answers_with_its_key_and_ends_with_the_command(cluster, base):
    with serving(base, "--site", cluster.site, "--name", "mine", "--time", "30m") as client:
        assert client.chat.completions.create(model="mine", messages=[user("Hi")], max_tokens=3).usage.completion_tokens
        assert cluster("squeue", "-h", "-o", "%P %l %b").split() == ["small-g", "30:00", "gres:gpu:1"]
        (script,) = cluster.project.folder.glob("work/serve/*/job.sbatch")
        assert client.api_key not in script.read_text() + script.with_name("job.log").read_text()
    wait_for(lambda: not cluster("squeue", "-h"))


@pytest.mark.drill
def test_a_job_survives_its_wall_time_and_a_failed_node(cluster):
    up_to_training(cluster, *ENDLESS)
    cluster.run(*ENDLESS, "sft.resources.time=1h", options=["--until", "sft"])
    job, metrics = cluster.step("sft.train")["job"], cluster.work("sft.train") / "scratch/metrics.jsonl"

    # The wall time comes near only once training is under way. Slurm itself then sends the signal, within 30 s.
    wait_for(lambda: updates(metrics), 600, 0.5)
    first = first_timing(metrics)
    (folder,) = cluster.project.run_folder.glob("jobs/*sft.train*")
    cluster("scontrol", "update", f"job={job}", "timelimit=10")
    wait_for((folder / "stop-0").exists)
    cluster("scontrol", "update", f"job={job}", "timelimit=60")
    wait_until_training(folder, 1, metrics)
    assert checkpoints(cluster) and first_timing(metrics) == first
    assert f"left in job {job}" in cluster.step("sft.train")["detail"]

    node = cluster("squeue", "-h", "-j", job, "-o", "%N")
    cluster("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    wait_until_training(folder, 2, metrics)
    assert first_timing(metrics) == first
    cluster.project("cancel", "small")
    cluster.until("sft.train", "cancelled")
    steps = [line["step"] for line in read_rows(metrics)]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.drill
def test_a_node_that_falls_silent_requeues_the_job_and_a_dead_rank_fails_it(cluster):
    up_to_training(cluster, *ENDLESS)
    sets = [*ENDLESS, "sft.resources.nodes=2", "sft.save_every=5", "site.images.eval=null"]
    cluster.run(*sets, options=["--until", "sft"])
    (folder,) = cluster.project.run_folder.glob("jobs/*sft.train*")

    def on_second_node(attempt):
        words = [str(folder), "0", str(attempt), "1"]
        found = [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-4:] == words]
        return [found[-1], *found[-1].children(recursive=True)]

    wait_for(lambda: checkpoints(cluster), 600, 2)
    first = first_timing(metrics := cluster.work("sft.train") / "scratch/metrics.jsonl")
    for process in on_second_node(0):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until_training(folder, 1, metrics)
    assert first_timing(metrics) == first
    assert "Node 1 of the job no longer answers" in (cluster.work("sft.train") / "log.txt").read_text()
    on_second_node(1)[-1].kill()
    cluster.until("sft.eval", "cancelled")
    assert "A rank died" in cluster.step("sft.train")["detail"]
    assert cluster.project.status()["jobs"][0]["attempts"] == 2


def test_a_submission_waits_for_a_controller_that_is_away(cluster, monkeypatch):
    real = Path(os.environ["SLURM_CONF"]).read_text()
    (own := cluster.project.folder / "slurm.conf").write_text(real + "SlurmctldPort=16900\nMessageTimeout=2\n")
    monkeypatch.setenv("SLURM_CONF", str(own))
    with monkeypatch.context() as hurried:
        hurried.setattr(slurm, "RETRY_SECONDS", 0)
        assert "controller does not answer" in cluster.run(HELD, options=["--until", "base"], expect=1).err
    launched = Launched("run", "small.yaml", "--site", cluster.site, "--until", "base", "--set", HELD)
    launched.until("Waiting up to")
    own.write_text(real)
    said = launched.end(expect=0)
    jobs = cluster.project.status()["jobs"]
    assert {job["state"] for job in jobs} == {"PENDING"}
    assert len({job["name"] for job in jobs}) == len(jobs) == said.count("submitted as")


@pytest.mark.drill
def test_a_job_outlasts_a_failing_file_system_and_a_killed_controller(cluster):
    sets = ["dpo=null", "grpo=null", "sft={steps: 15, save_every: 5}"]
    cluster.project.run(*sets, options=["--workdir", "unbroken"])
    up_to_training(cluster, *sets)
    (cluster.project.folder / "sitecustomize.py").write_text(OUTAGE)
    hold = Hold(cluster.project, "sft", 6)
    sets += ["site.container=never", "site.slurm.node.gpus=0", f"site.env.PYTHONPATH={cluster.project.folder}"]
    cluster.run(*sets, hold.setting)
    hold.wait(6)
    submitted = cluster.submitted()
    (folder,) = cluster.project.run_folder.glob("jobs/*sft.train*")

    os.kill(int(Path(os.environ["SLURM_CONF"]).with_name("slurmctld.pid").read_text()), signal.SIGKILL)
    try:
        waiting = Launched("run", "small.yaml", "--site", cluster.site, "--wait", *set_options(*sets, hold.setting))
        assert cluster.project("status", "small").status == 0
        waiting.until("controller does not answer")
        with outage(cluster.project, "EIO", only=".distcp"):
            hold.release(6)
            wait_for((folder / "requeue-0.json").exists)
        # The job's first request to be queued again finds no controller, and scontrol complains.
        wait_for(lambda: (folder / "job.log").read_text().partition("Queueing again.\n")[2])
    finally:
        cluster("slurmctld")
    waiting.end(expect=0)
    assert cluster.submitted() == submitted
    assert cluster.project.stored("sft/manifest.json")["result"]["resumed_after"] == 5
    assert same_weights(*(cluster.project.folder / top / "runs/small/sft/model" for top in ("work", "unbroken")))


def test_odd_text_passes_through_make_slurm_and_the_image_and_a_token_does_not(cluster, monkeypatch):
    odd, token = "it's $(touch ran) `touch ran`; é, 語", "hf_" + "kept" * 8
    monkeypatch.setenv("HF_TOKEN", token)
    (top := cluster.project.folder / odd).mkdir()
    data = (cluster.project.folder / "sft.jsonl").rename(top / '"a"\n#SBATCH --nodes=9 %j.jsonl')
    sets = ["dpo=null", "grpo=null", "eval=null", "site.images.eval=null", f"sft.data={json.dumps(str(data))}"]
    sets += [f"export.license={json.dumps(odd)}", "name=pää"]
    where = [f"RECIPE={cluster.project.folder}/small.yaml", f"SITE={cluster.site}", f"WORKDIR={top}"]
    done = make("pipeline", "WAIT=1", f"SET={shlex.join(sets)}", *where)
    card = ModelCard.load(top / "runs/pää/export/model/README.md")
    assert odd in html.unescape(card.text) and token not in done.stdout + done.stderr
    assert not (ROOT / "ran").exists() and not list(cluster.project.folder.rglob("ran"))
    assert not [path for path in top.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]


def test_a_job_that_cannot_write_its_log_is_not_taken_for_cancelled(cluster):
    cluster.run(HELD, options=["--until", "base"])
    (folder,) = cluster.project.run_folder.glob("jobs/0001-*")
    (folder / "job.log").symlink_to(folder / "not/mounted")
    cluster("scontrol", "release", cluster.step("eval.prepare")["job"])
    wait_for(lambda: "Every node must be able to write in" in str(cluster.project.status()), 120, 1)
    assert cluster.project.status()["state"] == "failed"


def test_requeues_without_progress_are_bounded(cluster):
    up_to_training(cluster, *ENDLESS)
    cluster.run(*ENDLESS, HELD, "site.slurm.max_requeues=1", options=["--until", "sft"])
    (folder,) = cluster.project.run_folder.glob("jobs/*sft.train+sft.gate")
    for attempt in range(5):
        (folder / f"stop-{attempt}").touch()
    cluster("scontrol", "release", cluster.step("sft.train")["job"])
    assert "2 attempts in a row saved nothing new" in cluster.until("sft.train", "failed")["detail"]
    cluster.until("sft.eval", "cancelled")


@pytest.mark.drill
def test_a_job_that_hangs_dumps_its_stacks_and_sends_mail(cluster):
    up_to_training(cluster, *ENDLESS)
    hold = Hold(cluster.project, "sft", 1)
    cluster.run(
        *ENDLESS, hold.setting, "site.slurm.hang_after=45s", "site.mail=me@example.org", options=["--until", "sft"]
    )
    job = cluster.step("sft.train")["job"]
    hold.wait(1)
    assert "The step hung" in cluster.until("sft.train", "failed")["detail"]
    assert "hold.py" in cluster.project("logs", "small").out
    mailbox = Path(os.environ["SLURM_CONF"]).with_name("mailbox")
    wait_for(lambda: mailbox.exists() and f"Job_id={job} " in mailbox.read_text())


@pytest.mark.drill
def test_a_run_saves_and_stops_at_its_cap(cluster):
    up_to_training(cluster, *ENDLESS)
    cluster.run(*ENDLESS)
    metrics = cluster.work("sft.train") / "scratch/metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, 600, 0.5)
    # The job uses 0.04 GPU-hours in 36 s. How long it took to start makes no difference.
    cap = round(cluster.project.status()["gpu_hours"] + 0.04, 2)
    assert f"its cap is {cap}" in cluster.run(*ENDLESS, f"site.max_gpu_hours={cap}", options=["--wait"], expect=1).err
    status = cluster.project.status()
    assert checkpoints(cluster) and cap <= status["gpu_hours"] < cap + 0.04 and status["jobs"][0]["attempts"] == 1
    assert f"its cap is {cap}" in cluster.run(*ENDLESS, expect=2).err


@pytest.mark.drill
def test_a_smoke_run_is_one_debug_job_and_ends_the_warning(cluster):
    sets = [f"{stage}.max_length=256" for stage in ("sft", "dpo", "grpo")] + ["site.images.eval=null"]
    plan = ["--site", cluster.site]
    assert "No smoke run has passed" in cluster.project.run(*sets, options=plan, command="plan").out
    assert "The smoke run is done" in cluster.run(*sets, options=["--smoke", "--wait"]).out
    (job,) = json.loads(cluster.project("status", "small-smoke", "--json").out)["jobs"]
    assert job["partition"] == "dev-g"
    assert "No smoke run" not in cluster.project.run(*sets, options=plan, command="plan").out
    assert "No smoke run" in cluster.project.run(options=plan, command="plan").out


@pytest.mark.drill
def test_doctor_checks_each_image_on_two_nodes(cluster):
    outcome = cluster.project("doctor", "--site", cluster.site, "--json")
    findings = {finding["check"]: finding for finding in json.loads(outcome.out)}
    assert outcome.status == 0, findings
    for image in IMAGES:
        assert findings[f"{image}: all-reduce"]["detail"].startswith("2 ranks")
        assert findings[f"{image}: training"]["verdict"] == findings[f"{image}: gradients"]["verdict"] == "ok"
        assert findings[f"{image}: context parallelism"]["detail"].startswith("rows split over 2 of 2")
        assert findings[f"{image}: expert parallelism"]["detail"].startswith("experts divided between 2 of 2")
    assert findings["train: speed"]["detail"].startswith("MFU ")
    assert "2 learners of 2 devices" in findings["verl: weight sync"]["detail"]
    assert "2 learners of 4 devices" in findings["verl-split: weight sync"]["detail"]


@pytest.mark.drill
def test_doctor_says_what_to_do_about_a_broken_network_or_site(cluster):
    broken = ["--set", "site.env.GLOO_SOCKET_IFNAME=none0", "--set", "site.images={vllm: null, eval: null}"]
    outcome = cluster.project("doctor", "--site", cluster.site, "--json", *broken)
    last = json.loads(outcome.out)[-1]
    assert (outcome.status, last["check"], last["verdict"]) == (1, "train: all-reduce", "problem")
    assert "none0" in last["detail"] and "--nodes 1" in last["detail"]
    outcome = cluster.project("doctor", "--site", cluster.site, "--nodes", "3", "--set", "site.binds=[/nowhere]")
    assert "not ready: bind /nowhere, account" in outcome.err
