import json

import pytest


@pytest.fixture
def planned(project):
    def planned(*sets):
        outcome = project("plan", "9b", "--site=lumi", "--account=p", "--json", *(f"--set={each}" for each in sets))
        assert outcome.status == 0, outcome.err
        plan = json.loads(outcome.out)
        return plan | {"evaluation": {each["name"]: each for each in plan["evaluation"]}}

    return planned


def test_plan_counts_the_tokens_and_gpu_hours_of_every_evaluation_and_second_look(planned):
    only = ["eval.suites=[]", "eval.references=null", "eval.tasks={ruler: {lengths: 65536, limit: 10}}"]
    plan = planned(*only)
    first, second = plan["evaluation"].values()
    document = 65536 + 16 * 40
    # There are eight stages and a base, which is prompted in two ways for its first look and in one for its second.
    assert (first["prompt_tokens"], second["prompt_tokens"]) == (10 * 10 * document, 9 * 30 * document)
    # No GPU could read the prompts faster than this.
    assert first["hours"] > 2 * 7e9 * first["prompt_tokens"] / (8 * 191.5e12) / 3600
    # Each takes a few minutes, so it runs on one node.
    assert first["gpu_hours"] == pytest.approx(4 * first["hours"]) == pytest.approx(second["gpu_hours"] / 2.7)
    assert any({"sft.eval", "sft.gate"} <= {*job["steps"]} for job in plan["jobs"])
    assert list(planned(*only, "eval.tasks.ruler.second_limit=0")["evaluation"]) == ["gated tasks"]


def test_plan_names_worked_examples_and_counts_evaluation_against_the_cap(planned):
    plan = planned()
    assert plan["worked_examples"]["gsm8k"] == 3 and "calculator" not in plan["worked_examples"]
    training = sum(each["gpu_hours"] for each in plan["estimates"])
    assert any("Training and evaluation" in each for each in planned(f"site.max_gpu_hours={training + 1}")["warnings"])
