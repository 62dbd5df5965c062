"""The user's whole way: push, pull, a pipeline through Slurm, and its reproduction from the tag."""

import json
import shutil

import pytest

from support.commands import make
from support.faults import Hold
from support.files import read_rows
from support.images import kept_mounted
from support.tensors import same_weights

SHORT = (
    "model.steps=40 sft.steps=30 dpo.steps=12 dpo.resources.nodes=2 grpo.steps=2 grpo.batch_size=8 gates.tolerance=1 "
    "eval.tasks.copy.limit=8 eval.tasks.stop=null eval.tasks.last=null eval.tasks.largest=null eval.tasks.needle=null "
    "eval.tasks.sums=null eval.tasks.refusal=null tool-sft=null tools=null safety=null merge.last=2 merge.every=1"
)


@pytest.fixture(autouse=True)
def mounted_pulls(tmp_path):
    with kept_mounted(tmp_path, "*/files/*.sif"):
        yield


@pytest.mark.drill
def test_a_requeued_two_node_pipeline_is_reproduced_bit_for_bit_from_its_tag(warm, site):
    pushed = make("push", "TAG=v1", f"SITE={site}").stdout.split()
    elsewhere = warm.folder / "elsewhere.yaml"
    elsewhere.write_text(f"extends: {site}\nimage_dir: pulled")
    pulled = make("pull", "TAG=v1", f"SITE={elsewhere}").stdout
    assert len(pushed) == 3 and all("@sha256:" in reference and reference in pulled for reference in pushed)

    hold = Hold(warm, "dpo", 4)
    words = ["MODEL=tiny", f"SITE={elsewhere}", f"SET={SHORT} {hold.setting}"]
    make("pipeline", *words)
    hold.warn_of_wall_time(4)
    make("pipeline", *words, "WAIT=1")
    run = warm.folder / "work/runs/tiny"
    lock = json.loads((run / "run.lock").read_text())
    dpo = lock["results"]["dpo.train"]
    assert dpo["result"]["devices"] == dpo["environment"]["nodes"] == 2
    assert dpo["result"]["resumed_after"] == 4
    assert [line["step"] for line in read_rows(run / "dpo/metrics.jsonl")] == list(range(1, 13))
    assert {image["reference"] for image in lock["images"].values()} < set(pushed)
    for name, image in (("dpo.train", "train"), ("dpo.eval", "eval")):
        assert lock["results"][name]["environment"]["image"]["sha256"] == lock["images"][image]["sha256"]
    status = json.loads(warm("status", "tiny", "--json").out)
    assert status["state"] == "done" and status["gpu_hours"] > 0
    assert [job["name"] for job in status["jobs"] if job["attempts"] != 1] == ["dpo.reference+dpo.gate"]

    shutil.copytree(warm.folder / "work", warm.folder / "alone", symlinks=True)
    again = ["--rerun", "dpo", "--rerun", "dpo.reference", "--until", "dpo"]
    assert warm("run", "tiny", "--sets", SHORT, "--workdir", "alone", *again).status == 0
    one, two = (
        [line["loss"] for line in read_rows(warm.folder / top / "runs/tiny/dpo/metrics.jsonl")]
        for top in ("alone", "work")
    )
    assert two == pytest.approx(one, abs=2e-3)

    third = warm.folder / "third.yaml"
    third.write_text(f"extends: {site}\nimage_dir: again\nworkdir: fresh")
    report = make("reproduce", "TAG=v1", f"LOCK={run / 'run.lock'}", f"SITE={third}").stdout
    assert report.count("identical") == len(lock["steps"]), report
    (again,) = warm.folder.glob("fresh/reproductions/*/runs/tiny")
    assert json.loads((again / "dpo/manifest.json").read_text())["result"]["resumed_after"] == 0
    assert same_weights(again / "export/model", run / "export/model")
    assert not same_weights(run / "dpo/model", run / "sft/model")
