"""The rewards on rows in the layout of Dolci-Instruct-RL, with the constraints and the kinds of test that it adds."""

import json
import os
import sys

import pytest

from posttrain.data.row_filter import matches_where
from posttrain.recipe.load import load_recipe
from posttrain.rewards.ifeval_additions import ADDED_CHECKS, RENAMED
from posttrain.rewards.scorer import Scorer
from posttrain.utils.errors import RowError
from support.scoring import totals

STAGE = load_recipe("2b").stages["grpo"]
SCORER = Scorer(STAGE.rewards)
needs_seccomp = pytest.mark.skipif((sys.platform, os.uname().machine) != ("linux", "x86_64"), reason="needs seccomp")

REQUEST = {"prompt_to_repeat": "Name a lake."}
PARAGRAPH = "Dogs bark. Cats purr."
# Each constraint has its arguments, a reply that follows it, and replies that nearly do.
CONSTRAINTS = {
    "copy:repeat_phrase": (
        {"phrase": "Time heals all wounds", "small_n": 2},
        "Time mends all wounds. Time heals most wounds.",
        ["Time mends all wounds.", "Time heals all wounds. Time heals all wounds."],
    ),
    "copy:copy": (REQUEST, "Name a lake.", ["Name a lake. Saimaa."]),
    "copy:copying_simple": (REQUEST, " name a lake.\n", ["Saimaa"]),
    "copy:copying_multiple": (REQUEST | {"N": 2}, "Name a lake.\n******\nName a lake.", ["Name a lake."]),
    "new:copy_span_idx": (REQUEST | {"n_start": 5, "n_end": 10}, "a lake", ["Name a lake.", "lake"]),
    "detectable_format:sentence_hyphens": ({}, "Dogs bark.-Cats purr.", ["Dogs bark. - Cats purr.", "Dogs bark."]),
    "detectable_format:square_brackets": ({}, "[Dogs] [bark].", ["[Dogs bark]", "[Dogs] bark"]),
    "detectable_format:bigram_wrapping": ({}, "<<Dogs bark>> <<at night>>", ["<<Dogs>> <<bark>>", "Dogs"]),
    "keywords:no_adjacent_consecutive": ({}, "Dogs bark loudly", ["Dogs eat meat"]),
    "keywords:word_once": ({"keyword": "dog"}, "A dog among dogs", ["A dog and a Dog", "A cat"]),
    "keywords:word_count_different_numbers": (
        {"keyword": "dog", "frequency": 2, "relation": "less than"},
        "A dog and a dog",
        ["One dog here"],
    ),
    "keywords:exclude_word_harder": ({"keyword": "dog"}, "Dogma rules", ["Dog bites.", "I see a dog."]),
    "keywords:palindrome": ({}, "A man, a plan, a canal: Panama", ["Take a boat.", "Henry III, on the www in 2002"]),
    "keywords:keyword_specific_position": (
        {"keyword": "purr", "n": 2, "m": 2},
        PARAGRAPH,
        ["Cats purr. Dogs bark.", "Cats purr."],
    ),
    "keywords:start_end": ({}, "Dogs like other dogs", ["Dogs like other dogs.", "Dogs"]),
    "paragraphs:paragraphs": ({}, "Dogs bark.\n***\nCats purr.", [PARAGRAPH, "Dogs\n***\nbark\n***\nloudly"]),
    "paragraphs:paragraphs2": ({}, "Dogs bark.\n\nCats purr.", ["Dogs bark.\nCats purr.", "Dogs\n\nbark\n\nloudly"]),
    "first_word:first_word_sent": (
        {"first_word": ["dogs"]},
        "Dogs bark. Dogs run.",
        [PARAGRAPH, "Dogs bark\nCats purr"],
    ),
    "first_word:first_word_answer": ({"first_word": "dogs"}, PARAGRAPH, ["The dogs bark."]),
    "last_word:last_word_sent": ({"last_word": "too"}, "Dogs bark too. Cats purr too!", ["Dogs bark. Cats do too."]),
    "last_word:last_word_answer": ({"last_word": "purr"}, PARAGRAPH, ["Cats purr loudly."]),
    "punctuation:punctuation_dot": ({}, "Dogs bark!", ["Dogs bark."]),
    "punctuation:punctuation_exclamation": ({}, "Dogs bark.", ["Dogs bark!"]),
    "count:lowercase_counting": ({"N": 2}, PARAGRAPH, ["Dogs bark at night."]),
    "count:counting_composition": (
        {"n_sent": 2, "n_words": 2},
        "\n* * *\n".join(3 * [PARAGRAPH]),
        ["\n* * *\n".join(2 * [PARAGRAPH]), "\n* * *\n".join(3 * ["Dogs bark. Cats purr too."])],
    ),
    "count:count_unique": ({}, "Dogs bark. Cats purr.", ["Dogs bark. Dogs run."]),
    "count:count_increment_word": (
        {"keyword1": ["dog"], "keyword2": ["cat"]},
        "A dog, a cat and a cat",
        ["A dog and a cat"],
    ),
    "letters:letter_counting": ({"N": 9, "relation": "less than"}, "Dogs bark.", ["Dogs growl."]),
    "letters:letter_counting2": (
        {"letter": "r", "let_frequency": 3, "let_relation": "at least"},
        PARAGRAPH,
        ["Dogs bark."],
    ),
}


def scores(dataset, truth, *replies):
    row = {"prompt": "user: Q", "dataset": [dataset], "ground_truth": [truth]}
    assert matches_where(STAGE.data[0].where, row)
    return totals(SCORER, [f"Let me see.</think>{reply}" for reply in replies], **row)


def test_all_29_added_constraints_are_tried():
    assert CONSTRAINTS.keys() == ADDED_CHECKS.keys() | RENAMED.keys() and len(CONSTRAINTS) == 29


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_an_added_constraint(name):
    arguments, right, wrong = CONSTRAINTS[name]
    truth = repr([{"instruction_id": [name], "kwargs": [arguments or None]}])
    assert scores("ifeval", truth, right, "", *wrong) == [1, 0] + [0] * len(wrong)


def test_a_reply_earns_the_share_of_the_constraints_that_it_meets():
    truth = repr([{"instruction_id": ["keywords:palindrome", "punctuation:no_comma"], "kwargs": [None, None]}])
    assert scores("ifeval", truth, "Take the kayak", "Take the kayak, please", "A boat, please") == [1, 0.5, 0]


def python(source):
    return f"Here it is:\n```python\n{source}\n```\nFor example, it gives:\n```\n3\n```"


@needs_seccomp
@pytest.mark.parametrize("spelled", [json.dumps, repr])
def test_a_function_must_pass_every_listed_assertion(spelled):
    tests = spelled(["assert double(2) == 4", "assert double(3) == 6"])
    assert scores("code", tests, python("def double(n): return 2 * n"), python("def double(n): return n * n")) == [1, 0]


CASES = json.dumps([{"input": "2\n1 2\n", "output": "3\n"}, {"input": ["3", "1 2 4"], "output": ["7"]}])
PROGRAMS = {
    "input(); print(sum(map(int, input().split())))": 1,
    "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split()[1:])), ' ')\nsys.exit(0)": 1,
    "def main(): print(float(sum(map(int, open(0).read().split()[1:]))))\nif __name__ == '__main__': main()": 1,
    "import threading\nthreading.Thread(target=lambda: print(input() and sum(map(int, input().split())))).start()": 1,
    "print(sum(map(int, open('/dev/stdin').read().split()[1:])))": 1,
    "print(3)": 0,
    "input(); print(sum(map(int, input().split()))); print(0)": 0,
    "input(); print(sum(map(int, input().split()))); exit(1)": 0,
    "import os; os._exit(0)": 0,
    "print(": 0,
}


@needs_seccomp
def test_a_program_must_print_the_expected_output_for_every_input():
    assert scores("code_stdio", CASES, *map(python, PROGRAMS)) == list(PROGRAMS.values())


@needs_seccomp
def test_a_long_decimal_may_be_rounded_and_a_grid_is_no_marker_of_an_answer():
    cases = json.dumps([{"input": "3", "output": "#### 0.333333333333"}, {"input": "4", "output": "#### 0.25"}])
    programs = ["print('####', 1 / int(input()))", "print('####', round(1 / int(input()), 3))"]
    assert scores("code_stdio", cases, *map(python, programs)) == [1, 0]


@pytest.mark.parametrize(
    ("cases", "cause"),
    [
        ([{"input": "1", "output": "YES"}, {"input": "2", "output": "YES\n"}], "the same output"),
        ([{"input": "1", "output": ""}], "expects no output"),
        ([{"input": "Q", "output": "Q"}], "shows every test case"),
        ([{"input": 1, "output": "1"}], "both as text"),
    ],
)
def test_cases_that_would_prove_nothing_are_refused(cases, cause):
    with pytest.raises(RowError, match=cause):
        scores("code_stdio", json.dumps(cases), "print()")


def test_a_math_row_goes_to_math_alone():
    assert scores("math", "4", "It is 4.", "It is 5.") == [1, 0]
