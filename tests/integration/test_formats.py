"""Work folders that earlier versions wrote must open whole. Never rewrite an archive: add one for a new format.

Each archive holds a random Llama of 8 dimensions, toy data, recipes and their work folder.

- `1.tar.xz` dates from the first release. `done` went through Slurm jobs and an overridden gate to its export. `paused`
  was killed in training, after its checkpoint of update 150.
- `1-trl-trainer.tar.xz` was written by the last code that trained inside TRL's trainers. `done` went through SFT, DPO
  and GRPO to its export. `paused-KIND` was stopped after update 7 of 12, with a checkpoint of update 6, and
  `unbroken/KIND.jsonl` holds the metrics that the same process wrote when it went on.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from posttrain.plan.reuse import INPUT_CORRECTED
from posttrain.store.kinds import STEP_KINDS
from posttrain.store.results import Store
from posttrain.store.runs import Run
from posttrain.store.spec import FORMAT
from support.commands import command
from support.files import read_rows
from support.tensors import same_weights

ARCHIVES = Path(__file__).parents[1] / "formats"
TIMINGS = {"seconds", "tokens_per_second", "mfu", "peak_memory_gib"}


@pytest.fixture(params=range(1, FORMAT + 1))
def old(request, warm, tmp_path_factory, monkeypatch):
    # The archived jobs ended long ago, and this machine may have Slurm's commands without a cluster to say so.
    squeue = tmp_path_factory.mktemp("bin") / "squeue"
    squeue.write_text("#!/bin/sh\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(squeue.parent), prepend=":")
    subprocess.run(["tar", "-xf", ARCHIVES / f"{request.param}.tar.xz"], check=True)
    return warm


@pytest.fixture
def trl_trainer(warm):
    subprocess.run(["tar", "-xf", ARCHIVES / "1-trl-trainer.tar.xz"], check=True)
    return warm


def manifests(project):
    """Return every stored manifest. Each holds its starting time, so it differs if a step is computed again."""
    return {path.parent.name: path.read_text() for path in project.folder.glob("work/store/*/manifest.json")}


def stored(project, name):
    return Run(Store(project.folder / "work"), name)


def test_a_finished_run_shows_all_that_it_holds_and_gives_its_model(old):
    status = json.loads(old("status", "done", "--json").out)
    assert [step["state"] for step in status["steps"]] == ["done"] * 17 and status["state"] == "done"
    assert [status["scores"][stage]["copy"]["items"] for stage in ("base", "sft", "dpo")] == [5, 5, 5]
    assert {stage: gate["verdict"] for stage, gate in status["gates"].items()} == {"sft": "overridden", "dpo": "pass"}
    assert [(job["id"], job["attempts"]) for job in status["jobs"][:3]] == [("6", 1), ("7", 1), ("8", 1)]
    assert "sft.train finished" in old("logs", "done", "sft").out
    assert old("report", "done", "--out", "again.html").status == 0
    assert "A test of the format." in (old.folder / "again.html").read_text()
    assert old("compare", "done:sft", "done:dpo").status == 0
    assert old("export", "done", "--out", "model").status == 0
    assert same_weights(old.folder / "model", stored(old, "done").folder / "dpo/model")
    command("chat", "done", "--prompt", "Hi", "--max-new-tokens", "2")


def test_an_unfinished_run_resumes_from_its_checkpoint(old):
    assert re.search(r"sft.train .* resume if same rows", old("plan", "paused.yaml", "--verbose").out)
    shutil.rmtree(stored(old, "done").folder / "jobs")  # `clean` would ask Slurm about them.
    assert old("run", "paused.yaml", "--until", "fetch").status == old("clean", "--yes").status == 0
    assert old("run", "paused.yaml").status == 0
    run = stored(old, "paused")
    assert json.loads((run.folder / "sft/manifest.json").read_text())["result"]["resumed_after"] == 150
    assert [line["step"] for line in read_rows(run.folder / "sft/metrics.jsonl")] == list(range(1, 201))
    assert json.loads(old("status", "paused", "--json").out)["state"] == "done"


def test_plan_names_what_a_correction_computes_again_and_no_training_is_repeated(old):
    steps = {step["name"]: step for step in json.loads(old("plan", "done.yaml", "--json").out)["steps"]}
    reused = {name for name, step in steps.items() if step["reused"]}
    assert reused == {"base.fetch", "sft.fetch-0", "dpo.fetch-0", "eval.fetch-copy-0"}
    corrected = {name: step["correction"] for name, step in steps.items() if step["correction"]}
    assert corrected == {
        **dict.fromkeys(["sft.prepare", "dpo.prepare"], STEP_KINDS["prepare"].correction),
        "eval.prepare": STEP_KINDS["prepare_eval"].correction,
        **dict.fromkeys(["base.eval", "sft.eval", "dpo.eval"], STEP_KINDS["eval"].correction),
        **dict.fromkeys(["sft.gate", "dpo.gate"], STEP_KINDS["gate"].correction),
        **dict.fromkeys(["export", "export.card"], INPUT_CORRECTED),
    }
    assert {name: step["reused_unless_changed"] for name, step in steps.items() if step["reused_unless_changed"]} == {
        "sft.train": ["sft.prepare"],
        **{name: ["dpo.prepare", "sft.prepare"] for name in ("dpo.reference", "dpo.train")},
    }
    assert steps.keys() == {*reused, *corrected, "sft.train", "dpo.reference", "dpo.train"}
    reason = f"since {STEP_KINDS['eval'].correction}"
    assert reason in " ".join(old("plan", "done.yaml").out.split())
    assert f"{reason}: base.eval, sft.eval, dpo.eval." in " ".join(old("plan", "done.yaml", "--verbose").out.split())

    # An upgrade may change a shipped recipe's tasks too.
    other = json.loads(old("plan", "done.yaml", "--json", "--set", "eval.tasks.copy.limit=4").out)["steps"]
    assert {step["name"]: step["correction"] for step in other if step["correction"]} == corrected

    model = (stored(old, "done").folder / "dpo/model").resolve()
    stopped = old("run", "done.yaml")
    # The override covered the earlier scores, and holds only if they came out the same.
    rest = old("run", "done.yaml", *["--override", "sft"] * bool(stopped.status))
    assert rest.status == 0 and sorted(stopped.computed + rest.computed) == sorted(corrected)
    assert same_weights(stored(old, "done").folder / "export/model", model)


def test_a_run_from_trl_s_trainers_is_reused_and_only_judged_again(trl_trainer):
    before, export = manifests(trl_trainer), (stored(trl_trainer, "done").folder / "export/model").resolve()
    steps = json.loads(trl_trainer("plan", "done.yaml", "--json").out)["steps"]
    again = ["eval.prepare-second", "sft.gate", "dpo.gate", "grpo.gate", "export", "export.card"]
    assert [step["name"] for step in steps if not step["reused"]] == again
    assert {"sft", "reference", "dpo", "grpo", "eval"} < {step["kind"] for step in steps}
    outcome = trl_trainer("run", "done.yaml")
    assert (outcome.status, outcome.computed) == (0, again)
    assert before.items() <= manifests(trl_trainer).items()
    assert same_weights(stored(trl_trainer, "done").folder / "export/model", export)
    assert json.loads(trl_trainer("status", "done", "--json").out)["state"] == "done"


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_a_checkpoint_of_trl_s_trainers_resumes_to_the_metrics_of_the_unbroken_run(trl_trainer, kind):
    resumed = trl_trainer("run", f"paused-{kind}.yaml")
    assert resumed.status == 0, resumed.err
    folder = stored(trl_trainer, f"paused-{kind}").folder / kind
    assert json.loads((folder / "manifest.json").read_text())["result"]["resumed_after"] == 6
    unbroken = read_rows(trl_trainer.folder / f"unbroken/{kind}.jsonl")
    assert len(unbroken) == 12
    for ours, theirs in zip(read_rows(folder / "metrics.jsonl"), unbroken, strict=True):
        expected = {name: value for name, value in theirs.items() if name not in TIMINGS}
        # Another processor rounds differently.
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
