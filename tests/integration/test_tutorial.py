"""The tutorial's Python twin on the real SmolLM2, and its export in use: behind `serve`, and in llama.cpp."""

import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from posttrain import api
from posttrain.launch import gguf
from posttrain.model.tiny import write_random_base
from posttrain.steps.gguf import convert
from support.commands import command
from support.files import ROOT
from support.messages import user
from support.serving import serving

pytestmark = pytest.mark.xdist_group("tutorial")

LLAMA = ROOT / ".tools/llama.cpp"
TICKETS = {"I cannot sign in to the portal.": "login", "My home directory is over its limit.": "storage"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(ROOT / "docs/tutorial", tmp_path_factory.mktemp("tutorial") / "tickets")
    done = subprocess.run([sys.executable, "tickets.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (folder / "printed.txt").write_text(done.stdout)
    return folder


def test_the_twin_routes_tickets_and_is_stopped_for_what_it_forgot(folder):
    printed, run = (folder / "printed.txt").read_text(), api.open_run("tickets", workdir=folder / "work")
    assert "\nlogin\n" in printed and "The gate after sft stopped the run" in printed
    means = {(row["stage"], row["task"]): row["mean"] for row in run.scores()}
    assert means["sft", "routing"] > 0.8 > 0.2 > means["base", "routing"]
    assert means["base", "needle@128"] > means["sft", "needle@128"] + 0.5
    assert run.state == "done" and run.stages().column("verdict") == ["done", "overridden", "done"]
    assert run.metrics().column("step") == list(range(1, 22))
    rows = run.replies("sft", "routing")
    tickets = (folder / "tickets-test.csv").read_text()
    assert len(rows) == 24 and all(row["prompt"] in tickets for row in rows)
    assert all(row["score"] == (row["reply"] == row["answer"]) for row in rows)
    assert "It only routes tickets" in (folder / "ticket-router/README.md").read_text()
    assert (folder / "tickets.py").read_text().split("\n\n", 1)[1] in (ROOT / "docs/python.md").read_text()


def test_the_export_answers_through_serve(folder):
    with serving("ticket-router", cwd=folder) as client:
        for ticket, team in TICKETS.items():
            reply = client.chat.completions.create(model="ticket-router", messages=[user(ticket)], temperature=0)
            assert reply.choices[0].message.content == team


def test_the_export_answers_through_llama_cpp(folder):
    done = command("export", "tickets", "--format", "gguf", "--llama-cpp", LLAMA, "--out", "small", cwd=folder)
    assert "its log-probs within" in done.stderr and (folder / "small/README.md").exists()
    with gguf.llama_server(LLAMA / "bin/llama-server", folder / "small/tickets.gguf") as post:
        for ticket, team in TICKETS.items():
            reply = post("v1/chat/completions", {"messages": [user(ticket)], "temperature": 0})
            assert reply["choices"][0]["message"]["content"] == team


def test_a_conversion_that_computes_something_else_is_not_kept(folder, tmp_path):
    """This converter gets the rotary base wrong, which leaves a model that still loads and answers."""
    faulty = shutil.copytree(LLAMA / "gguf-py", tmp_path / "faulty/gguf-py").parent
    source = (LLAMA / gguf.CONVERTER).read_text()
    assert "add_rope_freq_base(rope_theta)" in source
    (faulty / gguf.CONVERTER).write_text(source.replace("add_rope_freq_base(rope_theta)", "add_rope_freq_base(5e4)"))
    (faulty / "bin").symlink_to(LLAMA / "bin")
    run = api.open_run("tickets", workdir=folder / "work")
    with pytest.raises(api.StepError, match="log-probs differ from the model's"):
        run.export(tmp_path / "out", format="gguf", llama_cpp=faulty)
    assert [path.name for path in tmp_path.iterdir()] == ["faulty"]


def test_a_model_in_qwen_s_layout_converts_too(folder, tmp_path, capsys, monkeypatch):
    """The converter knows only published tokenizers, so this random hybrid model has SmolLM2's."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "ticket-router")
    monkeypatch.setattr("posttrain.model.tiny.make_tokenizer", lambda *_: tokenizer)
    write_random_base(tmp_path / "model", [], seed=0, initializer_range=0.05)
    convert(str(LLAMA / gguf.CONVERTER), str(tmp_path / "model"), str(tmp_path / "model.gguf"), "model")
    probes = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert gguf.check(LLAMA / "bin/llama-server", tmp_path / "model.gguf", probes) < gguf.MAX_DIFFERENCE
