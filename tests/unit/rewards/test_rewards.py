import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.rewards import sandbox
from posttrain.utils.errors import InputError, RowError
from support.commands import command
from support.files import write_rows
from support.scoring import scorer_for, totals

MATH, CHOICE, IFEVAL = scorer_for("math"), scorer_for("choice"), scorer_for("ifeval")
PROSE = " This holds for the reasons given above, as anyone can check." * 7


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "18",
            ["18", "18.0", "**18**", "She makes 9 * 2 = $18 every day.", "3 + 4 = 7\n#### 18\nAnd 5 more"],
            ["180", ""],
        ),
        (
            "18",
            ["#### 1. Add them\nThe answer is 18.", "9 * 2 = <<9*2=18>>18\nA: 18", "<answer>18</answer> in 2 steps"],
            [],
        ),
        ("18", ["To answer this, take 3 apples and add 15, which gives 18.", "It costs $5 and $13, so $18."], []),
        ("18", ["The answer is 18 eggs in 2 days.", "**Final answer:**\n\n$18", "The answer is 9 * 2 = 18 eggs"], []),
        ("18", [r"\boxed{18}" + PROSE, "The answer is 18." + PROSE, r"$\boxed{\$18}$", r"\boxed{18 \text{ eggs}}"], []),
        (
            "18",
            ["The answer is 7. No: the answer is 18.", r"\boxed{7}, I erred. It is \boxed{18}", "So **18** in 2 days"],
            [],
        ),
        ("18", ["<think>7</think>18", "x = 18"], ["<think>It is 18", "18</think>7", "7</think><think>18"]),
        (
            "18",
            [],
            ["The answer is 18 or 20.", r"\boxed{20} or \boxed{18}", "Maybe 20 or 18", "18/5", "3.18", "no idea"],
        ),
        ("1,250", ["1250", "The answer is 1,250.", r"\boxed{1{,}250}", r"1\,250", "1 250 euros"], ["1.250", "250"]),
        (
            "18",
            ["#### 1. **Eggs**\n9\n#### **2. Money**\nShe makes $18.", "**Answer:**\n1. Eggs: 9\n2. She makes $18."],
            [],
        ),
        ("18", ["There are $18$ such $n$.", "A: 5 apples\nB: 13 apples\nTotal: 18", "The area is 18 m^2."], []),
        ("18", ['{"answer": "18", "sure": 0.9}', "Réponse\u00a0: 18 $ pour 9", "The answer is:\n- 18", "18,- €"], []),
        ("18", [f"The answer is {said}" for said in ("18 km/h", "`18`", "__18__", "18 ✅", "18cm", r"$18^\circ$")], []),
        ("18", [], ["It is 18π meters.", "The answer is 18√2 meters", "The answer is negative 18.", "It is not 18."]),
        ("18", [], ["The answer is 18 million.", r"\boxed{18ab}", "The answer is 100" + " - 1" * 60 + " = 40"]),
        ("52_8", [r"\boxed{52_{8}}"], ["52_9"]),
        ("4:30", ["At 4:30 pm"], ["2:15"]),
        (6.02e23, [r"\boxed{6.02 \times 10^{23}}"], []),
        (r"\frac34", [r"\boxed{\frac{3}{4} \text{ cup}}", "¾"], []),
        ("-7", ["It falls to -7.", "\N{MINUS SIGN}7", "-$7"], ["7", "It is 10-7"]),
        ("1e-05", ["0.00001", r"\boxed{10^{-5}}"], ["0.00002"]),
        ("0.0000001", ["1e-7"], ["0.0000002", r"\boxed{\frac{2}{10^7}}"]),
        ("1500000", ["About 1.5 million people", r"\boxed{1.5 \times 10^6}"], ["1500001", "1.5"]),
        ("25%", ["25", "0.25", r"\boxed{25\%}"], ["2500%"]),
        ("1/2", [r"\boxed{0.5}", r"It is \frac{1}{2}.", r"The answer is $\dfrac12$", "So it is 1/2 of it"], ["2", "1"]),
        ("1/3", ["0.333333"], ["0.3"]),
        ("2.5", ["It takes 2 1/2 hours", "2½", "5/2"], ["1/2"]),
        (r"2\sqrt{3}", [r"So $\boxed{\sqrt{12}}$", "The answer is 2*sqrt(3)", r"We get \(2\sqrt3\)."], ["2", "3"]),
        (r"\frac{1}{2^{80}}", ["1/2^80"], ["1/2^81", r"\boxed{\frac{1}{2^{81}}}", "0"]),
        ("x = 1, 2", ["x = 1, 2", r"\boxed{1} and \boxed{2}", r"\boxed{2, 1}"], ["x = 2, 3", "2"]),
        ("(1,2)", [r"\boxed{(1, 2)}"], ["(2, 1)", "1.2"]),
        ("x^2+2x+1", [r"\boxed{(x+1)^2}"], ["1"]),
        (r"Add them to get $\boxed{5}$.", ["5"], ["6"]),
    ],
)
def test_math(answer, right, wrong):
    found = dict(zip(right + wrong, totals(MATH, right + wrong, answer=answer), strict=True))
    assert found == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("row", "answer", "right", "wrong"),
    [
        ({"language": "de"}, "1250", ["Die Antwort ist 1.250 Euro für 2 Tage.", "1.250,00 €"], ["1,250"]),
        ({"lang": "fi-FI"}, 1234.5, ["Vastaus on 1\u00a0234,5.", r"\boxed{1234{,}5}", "1234.5"], ["1,2345"]),
        ({"language": "French"}, "3,5", ["La réponse est 3,50 euros", "3.5"], ["35", "5"]),
        ({"language": "de"}, 2.125, ["2,125"], ["2125", "2.125"]),
        ({"language": "de"}, "70,000", ["70000", "70.000"], ["70"]),
        ({"prompt": "Ein Bauer verkauft jeden Tag Eier auf dem Markt. Wie viele sind es?"}, 1250, ["1.250"], ["1,250"]),
        ({"language": "de"}, 1500000, ["Es sind 1,5 Millionen."], ["1,5"]),
        ({"language": "en"}, "1,2", [r"\boxed{2, 1}"], ["1.2"]),
        ({"prompt": "How many, in millions?"}, 18, ["18 million"], []),
        ({"language": "en"}, "3.5", ["3.5"], ["3,5"]),
    ],
)
def test_math_reads_numbers_as_the_language_writes_them(row, answer, right, wrong):
    assert totals(MATH, right + wrong, answer=answer, **row) == [1] * len(right) + [0] * len(wrong)


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(["", "5", "25"]), st.sampled_from([",.en", ".,de", " ,fr", "'.en"])
)
def test_math_reads_any_grouped_number(whole, decimals, style):
    answer = f"{whole}.{decimals or 0}"
    written = f"{whole:,}".replace(",", style[0]) + (style[1] + decimals if decimals else "")
    assert totals(MATH, [f"So {written} in all.", f"{whole + 1}"], answer=answer, language=style[2:]) == [1, 0]


@pytest.mark.parametrize("unit", [" ", "1", "111 ", "1,", "$", "{", "\\boxed{", "\\[", "answer is ", "*", "(", "A "])
def test_a_reply_that_loops_is_scored_like_any_other(unit):
    """What runs outside the sandbox would take minutes on these if it were quadratic."""
    reply = f"The answer is {unit * 30_000} no"
    for scorer, answer in [(MATH, "7"), (CHOICE, "C"), (scorer_for("exact"), "yes")]:
        assert totals(scorer, [reply], answer=answer) == [0]


def test_repeating_the_sum_is_no_answer():
    assert totals(MATH, ["12 * 13", "12 * 13 = 156"], prompt="What is 12*13?", answer=156) == [0, 1]


def test_math_works_from_a_thread_and_a_tower_cannot_hang_it():
    replies = [r"\boxed{0.5}", "no idea", r"\boxed{9^{9^{9^9}}}", r"\boxed{1/2}"]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(totals, MATH, replies, answer="1/2").result() == [1, 0, 0, 1]


def test_math_that_runs_out_of_time_has_no_verdict():
    scorer = scorer_for({"kind": "math", "timeout": 1})
    assert totals(scorer, [r"\boxed{(x+y+z+1)^{9000}}", "6"], answer="5") == [None, 0]
    assert scorer.failures == {"math: scoring took over 1 s": 1}


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("This is a hard one. The answer is C.", "C"),
        ("A good question. I would pick B", "B"),
        ("**Answer:** (D)", "D"),
        ("c", "C"),
        ("B) Paris", "B"),
        (r"\boxed{A}", "A"),
        ("The answer is A. No, wait: the answer is B.", "B"),
        ("The answer is A because B is too small.", "A"),
        ("Option A is wrong. The correct answer is option (c), Paris.", "C"),
        ("The answer to this question is D: a whale.", "D"),
        ("Answer:\nB", "B"),
        ("<answer>b</answer>", "B"),
        ("Die Antwort ist B.", "B"),
        ("The answer is I.", "I"),
        ("The answer is B: vitamin C is the best source.", "B"),
        ("The answer is C.\n\n#### A. Berlin\nA is right only if", "C"),
        ("The answer is A.\n\nThe most tempting wrong answer is B.", "A"),
        ("A) no\nB) no\nTherefore, I choose C.", "C"),
        *((reply, "C") for reply in ('{"answer": "C"}', r"\boxed{\mathrm{C}}", "It is **C. Paris**.", "答案是C")),
        *((reply, "A") for reply in ("The answer is A given the facts.", "I think it's A.")),
        *((reply, None) for reply in ("It is not B.", "I would not choose B", "Answer: A B C D")),
        ("The answer is a matter of taste.", None),
        ("Answer: A whale is no fish", None),
        ("The answer is A or B.", None),
        ("The answer is A, B or C.", None),
        ("A) one\nB) two", None),
        ("I do not know.", None),
    ],
)
def test_choice(reply, letter):
    assert [each for each in "ABCDI" if totals(CHOICE, [reply], answer=each) == [1]] == ([letter] if letter else [])


@pytest.mark.parametrize(
    ("reward", "row", "scores"),
    [
        ("exact", {"answer": ["Oulu", "Uleåborg"]}, {" oulu. ": 1, "The answer is **Uleåborg**": 1, "Not Oulu": 0}),
        ({"kind": "exact", "ignore_case": False}, {"answer": "-1.5"}, {r"\boxed{-1.5}": 1, "1.5": 0, "-15": 0}),
        ("format", {}, {"<think>a</think>b": 1, "b": 1, "<think>a": 0, "a</think>b</think>c": 0}),
        (
            {"kind": "format", "holds": "boxed"},
            {},
            {r"\boxed{1}": 1, r"\boxed{1}\boxed{2}": 0, r"\boxed{1}</think>1": 0},
        ),
        ({"kind": "format", "holds": "json"}, {}, {'```json\n{"a": 1}\n```': 1, "{a}": 0}),
        ({"kind": "format", "holds": "answer_tags"}, {}, {"<answer>1</answer>": 1, "<answer></answer>": 0}),
        ({"kind": "format", "pattern": "^Yes"}, {}, {"No</think>Yes": 1, "Yes</think>No": 0}),
        ({"kind": "length", "min": 2, "max": 4}, {}, {"a": 0.5, "a b c d e f</think>a b": 1, "a b c d e f": 0.5}),
        (
            "language",
            {"language": "fi"},
            {"In English</think>Pääkaupunki on Helsinki.": 1, "It is Helsinki, of course.": 0},
        ),
        (
            "language",
            {"prompt": "Quelle est la plus grande ville de la Finlande ?"},
            {"C'est la capitale.": 1, "42": 0},
        ),
    ],
)
def test_the_simple_rewards(reward, row, scores):
    assert totals(scorer_for(reward), scores, **row) == list(scores.values())


def asking(name, **options):
    return {"instruction_id_list": [name], "kwargs": [options]}


def rlvr(name, **options):
    return {"ground_truth": json.dumps({"func_name": name, "N": None, "word": None, **options})}


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (asking("punctuation:no_comma", num_words=None), "a, b</think>No comma", " "),
        (asking("keywords:letter_frequency", letter="#", let_frequency=2.0, let_relation="at least"), "#a #b", "#a b"),
        (asking("detectable_content:postscript", postscript_marker="(PS"), "Hello.\n(PS bye)", "Hello. PS bye"),
        (asking("keywords:existence", keywords=["C++"]), "I like c++", "I like C"),
        (
            asking("length_constraints:number_sentences", num_sentences=3, relation="less than"),
            "Mr. Li is in. Go!",
            "One is. Two is. Three is.",
        ),
        (
            asking("change_case:capital_word_frequency", capital_frequency=2, capital_relation="at least"),
            "OK. GO on.",
            "OK then",
        ),
        ({"instruction_id_list": ["punctuation:no_comma", "startend:quotation"], "kwargs": [{}, {}]}, '"Both"', "One"),
        ({"ground_truth": ["[{'instruction_id': ['startend:quotation'], 'kwargs': [None]}]"]}, '"Hi"', "Hi"),
        (rlvr("verify_keyword_frequency", word="cat", N=2), "Cat, cats and a cat", "cat cat cat"),
        (rlvr("validate_word_constraint", N=3, quantifier="at most"), "one two three", "one two three four"),
        (rlvr("verify_sentence_constraint", N=4, quantifier="around"), "One is. Two is. Three is.", "One is."),
        (rlvr("verify_paragraph_count", N=2), "a\n* * *\nb", "a\n* * *"),
        (rlvr("validate_choice", options=["A", "B"]), "It is A", "A or B"),
        (asking("language:response_language", language="sv"), "Huvudstaden är Stockholm och den är vacker.", "123"),
        (rlvr("validate_lowercase"), "quiet", "Loud"),
    ],
)
def test_ifeval(row, right, wrong):
    assert totals(IFEVAL, [right, wrong], **row) == [1, 0]


def test_language_constraints_get_one_verdict():
    """Unseeded, langdetect takes this for either of two languages."""
    row = asking("language:response_language", language="en")
    assert len({totals(IFEVAL, ["hello friend"], **row)[0] for _ in range(50)}) == 1


@pytest.mark.parametrize(
    ("reward", "row", "reason"),
    [
        ("math", {}, "no answer"),
        ("math", {"answer": "Paris is the capital"}, "not a number"),
        ("math", {"answer": "Paris"}, "not a number"),
        ("math", {"answer": ["2", "3"]}, "exactly one"),
        ("math", {"answer": "1,250", "language": "de"}, "may be a decimal or a whole number"),
        ("math", {"answer": "1.250", "language": "de"}, "may be a decimal or a whole number"),
        ("math", {"solution": "We get $x=3$. Check that it holds: $3+1=4$."}, "marks no final answer"),
        ("math", {"answer": "concave up on $(0, 1)$"}, "not a number"),
        ("choice", {"answer": "x^2 + C"}, "not a letter"),
        ("choice", {"answer": "42"}, "not a letter"),
        ("ifeval", asking("keywords:anagram"), "not one of IFEval's"),
        ("ifeval", asking("keywords:word_once"), "lacks keyword"),
        ("ifeval", asking("length_constraints:number_words", relation="at least"), "needs valid kwargs"),
        ("ifeval", rlvr("validate_nothing"), "not one of the RLVR"),
        ("ifeval", rlvr("verify_bullet_points"), "lacks n"),
        ("ifeval", rlvr("validate_word_constraint", N=3, quantifier="near"), "cannot be checked"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused(reward, row, reason):
    with pytest.raises(RowError, match=reason):
        totals(scorer_for(reward), ["reply"], **row)


def test_one_mixed_set_is_routed_by_row_and_weighted():
    scorer = scorer_for(
        "math", "ifeval", {"kind": "exact", "where": {"topic": "towns"}}, {"kind": "format", "weight": 0.5}
    )
    assert totals(scorer, ["4", "5"], answer="4") == [1.5, 0.5]
    assert totals(scorer, ["a", "a, b"], **asking("punctuation:no_comma")) == [1.5, 0.5]
    assert totals(scorer, ["Oulu"], answer="Oulu", topic="towns") == [1.5]
    assert totals(scorer_for("math", "exact"), ["4.0", "4"], answer="4", reward="exact") == [0, 1]
    assert totals(scorer_for("math", "choice"), ["The answer is C.", "C. Paris"], answer="C") == [1, 1]
    assert totals(scorer_for("math", "exact"), ["Yes", "sey"], answer="yes") == [1, 0]
    unknown = {"answer": "4", **asking("keywords:anagram")}
    for row in ({}, unknown, {"answer": "4", "reward": "math,judge"}, {"ground_truth": ["4"], "dataset": ["code"]}):
        with pytest.raises(RowError):
            totals(scorer, ["4"], **row)


OWN = """
import os, time

def grade(completion, answer, level, bonus=0):
    print("noise")
    if completion == "hang": time.sleep(60)
    if completion == "die": os._exit(1)
    return {"raise": lambda: 1 / 0, "none": lambda: None, "nan": lambda: float("nan")}.get(
        completion, lambda: (completion == answer) * level + bonus)()

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth and data_source == "mine")}
"""


def test_any_failure_of_any_part_is_no_verdict_and_the_rest_keep_their_places(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    scorer = scorer_for({"path": f"{tmp_path}/own.py:grade", "timeout": 1}, "format")
    replies = ["4", "hang", "5", "die", "raise", "none", "nan", "4"]
    assert totals(scorer, replies, answer="4", level=3) == [4, None, 1, None, None, None, None, 4]
    assert len(scorer.failures) == scorer.failures.total() == 5
    with pytest.raises(RowError, match="no column `level`"):
        totals(scorer, ["4"], answer="4")
    verl = {"data_source": "mine", "reward_model": {"ground_truth": "4"}}
    assert totals(scorer_for(f"{tmp_path}/own.py"), ["4", "5"], **verl) == [1, 0]
    with pytest.raises(InputError, match="It has: grade, compute_score"):
        scorer_for(f"{tmp_path}/own.py:grad")
    workers = list(sandbox.workers.idle)
    sandbox.workers.close()
    assert workers and all(worker.process.poll() is not None for worker in workers)


def test_score_prints_a_line_for_every_row(tmp_path):
    rows = [{"completion": "So 4", "answer": 4}, {"Completion": "", "Answer": "4"}, {"completion": "4"}, {"answer": 4}]
    rows += [{"completion": [{"role": "assistant", "content": "1.250"}], "answer": "1250", "language": "de"}]
    done = command("score", write_rows(tmp_path / "rows.jsonl", rows), "--reward", "math")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"score": x} for x in (1, 0, None, None, 1)]
    assert "no answer to score against" in done.stderr and "line 3" in done.stderr
    assert "instruction_id_list" in command("score", tmp_path / "rows.jsonl", "--reward", "ifeval", expect=2).stderr
    assert "Did you mean 'math'" in command("score", tmp_path / "rows.jsonl", "--reward", "maths", expect=2).stderr
