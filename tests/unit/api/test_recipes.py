"""Recipes in Python, and functions in a reward's place."""

import linecache
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from posttrain import api

CELL = """
import re
import math as m
from collections import Counter
from helpers import double

WORDS, PATTERN, LIMITS = {"yes", "oui", "ja"}, re.compile("[a-z]+", re.I), {"most": (m.inf, 2)}

def words(text, lower=str(1) == "1"):
    return PATTERN.findall(text.lower() if lower else text)

def make(bonus):
    def agrees(completion: "Missing", *, extra=bonus + 1):
        counts = Counter(word for word in words(completion) if word in WORDS)
        return min(LIMITS["most"][0], double(counts.total())) + bonus + extra + m.floor(0.5)
    return agrees

reward = make(BONUS)
short = lambda completion: len(words(completion)) + BONUS
"""


@pytest.fixture
def run_cell(project, monkeypatch):
    """Run code as a notebook does: in `__main__`, with its text in linecache and in no file."""
    Path("helpers.py").write_text("def double(x): return 2 * x\ndef reward(completion): return 1")
    monkeypatch.syspath_prepend(project.folder)

    def run_cell(text, **given):
        name = f"<cell {hash(text)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), names := {"__name__": "__main__", **given})
        return names

    yield run_cell
    sys.modules.pop("helpers", None)


def with_reward(function):
    return api.load("small.yaml", {"grpo.rewards": [function]})


def key_of(recipe):
    return next(step["key"] for step in api.plan(recipe).steps if step["name"] == "grpo.train")


@pytest.mark.parametrize("name", ["reward", "short"])
def test_a_notebook_s_function_gives_the_same_score_in_a_fresh_process(run_cell, name):
    function = run_cell(CELL, BONUS=3)[name]
    (written,) = with_reward(function).settings["stages"]["grpo"]["rewards"]
    Path("helpers.py").unlink()
    call = [sys.executable, "-c", f"import function; print(function.{written['function']}('Yes, oui, non'))"]
    done = subprocess.run(call, cwd=Path(written["path"]).parent, capture_output=True, text=True)
    assert float(done.stdout or "nan") == function("Yes, oui, non"), done.stderr


def test_a_function_s_key_follows_what_it_uses_and_nothing_else(run_cell):
    first = key_of(with_reward(run_cell(CELL, BONUS=3)["reward"]))
    assert key_of(with_reward(run_cell("# A comment.\nOTHER = object()\n" + CELL, BONUS=3)["reward"])) == first
    assert key_of(with_reward(run_cell(CELL, BONUS=4)["reward"])) != first
    assert key_of(with_reward(run_cell(CELL.replace('"ja"', '"si"'), BONUS=3)["reward"])) != first


TOOL = """
import xml.etree.ElementTree
from typing import Literal

def tool(text: str, unit: Literal["C", "F"] | None = None):
    from helpers import double
    return double(xml.etree.ElementTree.fromstring(text).tag)
"""


def test_submodules_annotations_and_inner_imports_go_with_a_function(run_cell):
    (written,) = api.load("small.yaml", {"grpo.tools": [run_cell(TOOL)["tool"]]}).settings["stages"]["grpo"]["tools"]
    code = "import typing, function; print(function.tool('<a/>'), typing.get_type_hints(function.tool)['unit'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(written["path"]).parent, capture_output=True, text=True
    )
    assert done.stdout.startswith("aa ") and "Literal['C', 'F']" in done.stdout, done.stderr


def test_a_change_reads_no_file_again_and_moves_no_earlier_path(project, monkeypatch):
    recipe = api.load("small.yaml", {"sft.data": "dpo.jsonl"})
    Path("small.yaml").write_text("model: lab/other")
    monkeypatch.chdir("/")
    assert recipe.change({"seed": 1}).settings == recipe.settings | {"seed": 1}


def test_a_total_that_would_leave_out_a_stage_is_none():
    totals = api.plan(api.load("9b", {"model": "lab/unknown"}), site="lumi").totals
    assert totals["gpu_hours"] is totals["hours"] is None and api.plan("9b", site="lumi").totals["gpu_hours"] > 1000


def test_a_module_s_function_is_named_by_its_file(run_cell):
    recipe = with_reward(run_cell("from helpers import reward")["reward"])
    assert key_of(recipe) == key_of(with_reward("helpers.py:reward")) and not Path(".posttrain").exists()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("import threading\nLOCK = threading.Lock()\ndef f(completion): return LOCK", "LOCK is a lock that cannot be"),
        ("import functools\nf = functools.partial(len)", "is no plain function"),
        ("f, g = (lambda completion: 1), (lambda completion: 2)", "Give it a `def` of its own"),
        ("f = eval('lambda completion: 1')", "does not have the source"),
    ],
)
def test_a_function_that_cannot_be_written_out_is_refused(run_cell, cell, message):
    with pytest.raises(api.InputError, match=message):
        with_reward(run_cell(cell)["f"])


def test_a_change_gives_a_new_recipe_that_the_commands_can_run(project):
    recipe = api.load(project.recipe | {"name": "small"})
    odd = Path("it's: {a} #1 é😀.jsonl")
    odd.write_text(Path("sft.jsonl").read_text())
    changed = recipe.change({"sft.learning_rate": 1e-05, "dpo": None, "sft.data+": odd, "export.license": "null"})
    assert recipe.settings == api.load(Path("small.yaml")).settings and "dpo" in recipe.settings["stages"]
    sft = changed.settings["stages"]["sft"]
    assert (sft["learning_rate"], sft["data"][1]["path"]) == (1e-05, str(odd.resolve()))
    assert changed.settings["export"]["license"] == "null"
    changed.save("saved.yaml")
    assert api.load("saved.yaml").settings == changed.settings
    with pytest.raises(api.InputError, match="exists already"):
        recipe.save("saved.yaml")
    with pytest.raises(api.InputError, match="Did you mean 'steps'"):
        recipe.change({"sft.stpes": 3})


def test_the_plan_is_the_command_s_and_heeds_the_same_variables(project, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_WORKDIR", "elsewhere")
    plan = api.plan(api.load("small.yaml", {"site.max_gpu_hours": 5}), until="dpo")
    assert str(plan) + "\n" == project("plan", "small.yaml", "--until", "dpo").out
    assert plan.to_dict()["workdir"] == str(Path("elsewhere").resolve())
    assert pd.DataFrame(plan.stages)["stage"].tolist() == ["base", "sft", "dpo"]


def test_a_table_shows_text_as_text():
    table = api.Table([{"reply": "<script>\n" + "x" * 500, "score": 0.123456}] * 40)
    assert "<script>" not in table._repr_html_() and "10 more rows" in table._repr_html_()
    assert max(map(len, repr(table).splitlines())) < 100 and table.column("score")[39] == 0.123456
