"""Inserting and removing stages, and adding to inherited lists."""

import json

import pytest

from posttrain.recipe.load import checked_recipe, load_recipe, read_layers, with_changes
from posttrain.utils.errors import InputError

SHIPPED = ["sft", "reasoning", "dpo", "grpo", "tool-sft", "tools", "safety", "merge"]
MINE = {"kind": "sft", "data": "mine.jsonl"}


def load_with_notices(name, sets=()):
    return checked_recipe(with_changes(read_layers(name), sets))


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(file, **values):
        (path := tmp_path / f"{file}.yaml").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(values, indent=1))
        return str(path)

    return write


@pytest.mark.parametrize("after", ["base", *SHIPPED])
def test_a_stage_goes_after_any_other_and_the_next_starts_from_it(write, after):
    recipe = load_recipe(write("a", extends="9b", stages={"mine": MINE | {"after": after}}))
    place = ["base", *SHIPPED].index(after)
    assert list(recipe.stages) == [*SHIPPED[:place], "mine", *SHIPPED[place:]] and recipe.parent("mine") == after
    assert [recipe.parent(name) for name in SHIPPED[place : place + 1]] == ["mine"] * (after != "merge")
    sets = ["stages.mine={kind: sft, data: mine.jsonl}", f"mine.after={after}"]
    assert list(load_recipe("9b", sets).stages) == list(recipe.stages)


def test_inserted_stages_keep_their_order_and_their_place_when_their_neighbour_goes(write):
    stages = {"c": MINE | {"after": "b"}, "a": MINE | {"after": "dpo"}, "b": MINE | {"after": "dpo"}}
    part = write("part", stages=stages)
    recipe = load_recipe(write("whole", extends=["2b", part]), ["dpo=null"])
    assert list(recipe.stages)[:6] == ["sft", "reasoning", "a", "b", "c", "grpo"]
    sets = [f"stages.{name}={{kind: sft, data: mine.jsonl, after: sft}}" for name in "ab"]
    assert list(load_recipe("2b", sets).stages)[:3] == ["sft", "a", "b"]
    assert load_recipe(write("stored", **recipe.dump(exclude_none=True))).dump() == recipe.dump()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["dpo.after=sf"], "--set dpo.after: stages.dpo.after: there is no stage 'sf'. Did you mean 'sft'"),
        (["dpo.after=dpo"], "would come after itself"),
        (["stages={dpo: {after: grpo}, grpo: {after: dpo}}"], "would come after itself"),
        (["dpo.afer=sft"], "Did you mean 'after'"),
        (["grpo.tools+=calculator"], "no other layer has a list to add to. Write the whole list as `tools`"),
        (["stages.fork={from: sft@10, steps: 5, data+: a.jsonl}"], "no other layer has a list"),
        (["eval.suites+=math"], "--set eval.suites+: eval.suites: there is no suite 'math'"),
        (["safety.data+=a.jsonl"], "also one that `data+` adds"),
        (["sft.data+={path: a.jsonl, limt: 3}"], "--set sft.data+: stages.sft.data.2.limt"),
    ],
)
def test_a_change_that_cannot_be_made_says_why(sets, message):
    with pytest.raises(InputError) as error:
        load_recipe("2b", sets)
    assert message in str(error.value)


def test_sources_are_added_to_a_stage_s_own_each_from_its_file_s_folder(write, tmp_path):
    first = write("one/part", stages={"sft": {"data+": "a.jsonl"}})
    second = write("two/part", extends=first, stages={"sft": {"data+": [{"path": "b.jsonl", "limit": 5}]}})
    sets = ["sft.data+=c.jsonl", "sft.data+=d.jsonl", "grpo.rewards+=mine.py", "eval.suites+=coding"]
    recipe, shipped = load_recipe(write("whole", extends=["2b", second]), sets), load_recipe("2b")
    data, added = recipe.stages["sft"].data, ["one/a", "two/b", "c", "d"]
    assert data[:2] == shipped.stages["sft"].data
    assert [source.path for source in data[2:]] == [f"{tmp_path.resolve()}/{name}.jsonl" for name in added]
    assert [reward.kind for reward in recipe.stages["grpo"].rewards] == ["math", "ifeval", "code", "function"]
    assert recipe.eval.tasks.keys() > shipped.eval.tasks.keys()
    assert recipe.stages["reasoning"] == shipped.stages["reasoning"]


def test_a_name_may_end_in_a_plus(write):
    assert list(load_recipe(write("a", model="lab/m", stages={"c": MINE, "c+": MINE})).stages) == ["c", "c+"]


@pytest.mark.parametrize("stage", SHIPPED)
def test_any_shipped_stage_can_be_removed(stage):
    recipe, notices = load_with_notices("9b", [f"{stage}=null"])
    assert list(recipe.stages) == [name for name in SHIPPED if name != stage]
    lost = load_recipe("9b").eval.tasks.keys() - recipe.eval.tasks.keys()
    assert lost == ({"modes", "reasoning"} if stage == "reasoning" else set())
    assert bool(notices) == bool(lost) and all(name in notices[0] for name in lost)


def test_what_names_a_removed_stage_goes_with_it_unless_a_later_layer_names_it(write):
    stages = {
        "sft": MINE | {"steps": 9},
        "made": {"kind": "generate", "data": "prompts.jsonl", "from": "base"},
        "fork": {"from": "sft@3"},
        "mean": {"of": ["sft", "fork"]},
        "both": MINE | {"from": "base", "data": ["mine.jsonl", {"stage": "made"}]},
        "only": MINE | {"from": "base", "data": {"stage": "made"}},
        "student": {"from": "base", "teacher": "mean", "data": "prompts.jsonl"},
    }
    lower = write("lower", model="lab/m", stages=stages, compare=["base", "fork", "both"], export={"stage": "mean"})
    recipe, (notice,) = load_with_notices(write("upper", extends=lower, stages={"sft": None}))
    assert list(recipe.stages) == ["made", "both", "only"] and recipe.compare == ["base", "both"]
    assert recipe.export.stage is None and all(f"the stage {name}" in notice for name in ("fork", "mean", "student"))
    recipe = load_recipe(lower, ["made=null"])
    assert "only" not in recipe.stages and len(recipe.stages["both"].data) == 1
    with pytest.raises(InputError, match="'sft' is not an earlier stage"):
        load_recipe(write("wrong", extends=lower, stages={"sft": None, "new": MINE | {"from": "sft"}}))
    kept = load_recipe("2b", ["reasoning=null", "eval.tasks.modes.since=sft"]).eval.tasks
    assert kept["modes"].since == "sft" and "reasoning" not in kept
