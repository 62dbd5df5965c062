"""Users' rewards, tools and callbacks: the files that they import, and TRL's form."""

import json

import pytest

from posttrain.recipe.tools import FunctionTool
from posttrain.rewards import sandbox
from posttrain.rewards.user_code import imported_files
from posttrain.tools.toolbox import Toolbox
from posttrain.train.metrics import load_callback
from posttrain.utils.errors import InputError, RowError
from support.messages import user
from support.own_code_cases import BESIDE, write
from support.scoring import scorer_for, totals


@pytest.mark.parametrize(
    ("code", "score", "files"),
    [
        ("import math; return math.floor(7.5)", 7, []),
        ("import one; return one.ONE", 1, ["one.py", "two.py"]),
        ("from . import two; return two.TWO", 2, ["two.py"]),
        ("from .two import TWO; return TWO", 2, ["two.py"]),
        ("import importlib; return importlib.import_module('two').TWO", 2, ["two.py"]),
        ("from pack import THREE; return THREE", 3, ["pack/__init__.py", "pack/inner.py", "two.py"]),
        ("import plain.four as four; return four.FOUR", 4, ["plain/five.py", "plain/four.py"]),
        ("from plain import five; return five.FIVE", 5, ["plain/five.py"]),
    ],
)
def test_a_reward_imports_what_lies_beside_it_and_only_that_counts(tmp_path, code, score, files):
    write(tmp_path, BESIDE | {"own.py": f"def reward(completion):\n    {code}"})
    assert list(imported_files(tmp_path / "own.py")) == files
    assert totals(scorer_for(f"{tmp_path}/own.py"), ["x"]) == [score]
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_file_named_after_a_library_still_imports_that_library(tmp_path):
    write(tmp_path, {"yaml.py": "import yaml\ndef reward(completion): return yaml.safe_load(completion)"})
    assert totals(scorer_for(f"{tmp_path}/yaml.py"), ["3"]) == [3]


def test_files_in_two_folders_do_not_get_each_other_s_modules(tmp_path):
    code = "import util\ndef reward(completion):\n    import late\n    return util.N + late.N"
    for n in (1, 10):
        write(tmp_path / str(n), {"own.py": code, "util.py": f"N = {n}", "late.py": f"N = {2 * n}"})
    sandbox.workers.close()  # So that one process serves both.
    scorers = [scorer_for(f"{tmp_path}/{n}/own.py") for n in (1, 10)]
    assert [totals(scorer, ["x"]) for scorer in scorers * 2] == [[3], [30]] * 2
    with pytest.raises(InputError, match="No module named 'util'"):
        scorer_for(f"{write(tmp_path / 'alone', {'own.py': code})}/own.py")


def test_a_tool_keeps_objects_of_an_imported_class_between_calls(tmp_path):
    tool = "from state import Count\nclass Tally:\n    def __init__(self): self.count = Count()\n"
    tool += "    def add(self, n: int):\n        self.count.n += n\n        return self.count.n"
    write(tmp_path, {"tool.py": tool, "state.py": "class Count:\n    n = 0"})
    box = Toolbox([FunctionTool(kind="function", path=str(tmp_path / "tool.py"))], {0: tmp_path / "tool.py"})
    row = box.offer({"prompt": [user("Q")]}, {})
    (session,) = box.open(row, box.begin(row)).values()
    assert [session.call("add", {"n": 2}).text for _ in range(2)] == ["2", "4"]


def test_a_callback_imports_what_lies_beside_it(tmp_path):
    write(tmp_path, BESIDE | {"watch.py": "def callback(metrics):\n    import one\n    metrics['seen'] = one.ONE"})
    load_callback(f"{tmp_path}/watch.py")(metrics := {})
    assert metrics == {"seen": 1}


FOR_TRL = """
import json, pathlib

def seen(prompts, completions, level, log_metric, **kwargs):
    log_metric("calls", 1)
    given = {"prompts": prompts, "completions": completions, "level": level, "answer": kwargs["answer"]}
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(given))
    return range(len(completions))

def texts(completions, ground_truth): return [text == right for text, right in zip(completions, ground_truth)]
def messages(completions, **kwargs): return [len(each[0]["content"]) for each in completions]
async def later(completions, **kwargs): return [None if text == "?" else 0.5 for text in completions]
def stripped(completions, **kwargs): return [len(text.strip()) for text in completions]
def fetched(completions, **kwargs): return [len(each[-1].get("content")) for each in completions]
def initial(completions, **kwargs): return [text[0] == "A" for text in completions]
def too_few(completions, **kwargs): return [1]
def no_list(completions, **kwargs): return 1
def tokens(completions, completion_ids, **kwargs): return list(map(len, completion_ids))
"""


@pytest.fixture
def for_trl(tmp_path):
    return write(tmp_path, {"own.py": FOR_TRL}) / "own.py"


@pytest.mark.parametrize("prompt", ["Q", [user("Q")]])
def test_a_reward_for_trl_gets_lists_for_a_whole_group_in_the_form_of_its_prompt(for_trl, prompt):
    replies = ["<think>Hm</think>4", "", ""]
    assert totals(scorer_for(f"{for_trl}:seen"), replies, prompt=prompt, level=3, answer="So\n#### 4") == [0, 1, 2]
    assert json.loads(for_trl.with_name("seen.json").read_text()) == {
        "prompts": [prompt] * 3,
        "completions": replies if prompt == "Q" else [[{"role": "assistant", "content": text}] for text in replies],
        "level": [3] * 3,
        "answer": ["So\n#### 4"] * 3,
    }


def test_the_usual_rewards_for_trl_work(for_trl):
    assert totals(scorer_for(f"{for_trl}:texts"), ["4", "5"], answer="4") == [1, 0]
    assert totals(scorer_for(f"{for_trl}:messages"), ["", "abc"]) == [0, 3]
    assert totals(scorer_for(f"{for_trl}:fetched"), ["a", ""]) == [1, 0]
    assert totals(scorer_for(f"{for_trl}:stripped"), [" ab", ""], prompt=[user("Q")]) == [2, 0]
    assert totals(scorer_for(f"{for_trl}:initial"), ["A", "B"]) == [1, 0]
    assert totals(scorer_for(f"{for_trl}:initial"), ["A", ""]) == [None, None]
    assert totals(scorer_for(f"{for_trl}:later"), ["?", "a"]) == [None, 0.5]
    assert totals(scorer_for(f"{for_trl}:later", f"{for_trl}:messages"), ["?", "a"]) == [1, 1.5]


def test_a_reward_for_trl_that_cannot_work_says_why(for_trl):
    for name, why in {"too_few": "1 scores for 2 completions", "no_list": "not a list"}.items():
        scorer = scorer_for(f"{for_trl}:{name}")
        assert totals(scorer, ["a", "b"]) == [None, None] and why in scorer.reasons()
    with pytest.raises(RowError, match="no column `level`"):
        totals(scorer_for(f"{for_trl}:seen"), ["a"])
    with pytest.raises(InputError, match="takes `completion_ids`"):
        scorer_for(f"{for_trl}:tokens")
