import json
import re

import pytest

from posttrain.recipe.load import load_recipe, load_site
from posttrain.recipe.schema import Recipe
from posttrain.utils import shipped
from posttrain.utils.errors import InputError
from support.files import ROOT

SMALL = "model: owner/name\nstages:\n  sft:\n    data: [{path: rows.jsonl}]\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *sets):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(str(tmp_path / "mine.yaml"), sets)

    return write_and_load


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("tiny", "sft dpo grpo tool-sft tools safety merge"),
        ("branches", "low middle high"),
        ("branches-tiny", "trunk low high low-mean high-mean"),
        ("70b-nf4", "grpo"),
        *((name, "sft grpo") for name in ("35b-a3b", "80b-a3b")),
        ("135m", "sft dpo grpo"),
        ("agent-tiny", "sft agent"),
        ("9b-agent", "agent"),
        *((name, "sft reasoning distill distill-tools distill-chat") for name in ("2b-distill", "9b-distill")),
        ("9b-long", "sft reasoning dpo grpo tool-sft tools safety merge long"),
        *((name, "sft reasoning dpo grpo tool-sft tools safety merge") for name in ("2b", "9b", "2b-eu", "9b-eu")),
    ],
)
def test_shipped_recipes_load_and_survive_their_own_dump(name, stages):
    recipe = load_recipe(name)
    assert list(recipe.stages) == stages.split() and recipe.name == name
    assert Recipe.model_validate(json.loads(json.dumps(recipe.dump(exclude_none=True)))) == recipe


@pytest.mark.parametrize("written", ["1e-5", "1E-5", "1.0e-5", "0.00001", "'1e-5'"])
def test_a_rate_is_a_number_however_it_is_written(load, written):
    assert load(f"{SMALL}    learning_rate: {written}\n").stages["sft"].rate == 1e-5
    assert load(SMALL, f"sft.learning_rate={written}").stages["sft"].rate == 1e-5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rate: 1.9999e-65", "mine.yaml:5: stages.sft.learning_rate: 1.9999e-65 is probably a typo"),
        ("learning_rate: 1e5", "probably a typo"),
        ("learning_rate: .nan", "learning_rate"),
        ("learnig_rate: 1e-5", "mine.yaml:5: stages.sft.learnig_rate: unknown key. Did you mean 'learning_rate'?"),
        ("lora: {rnk: 4}", "Did you mean 'rank'?"),
        ("batch_size: 0", "batch_size: should be greater than or equal to 1"),
        ("steps: true", "should be a number"),
        ("steps: 2.5", "integer"),
        ("steps: 2\n    epochs: 1", "steps or epochs, not both"),
        ("steps: 2\n    steps: 3", "mine.yaml:6: not valid YAML: found duplicate key"),
        ("from: dpo", "not an earlier stage"),
        ("kind: stf", "Did you mean 'sft'?"),
        ("trl: {packing: true}", "trl.packing: TRL has no such option, or posttrain bypasses it"),
        ("steps:\xa02", "no-break spaces"),
        ("steps: [", "not valid YAML"),
    ],
)
def test_a_bad_stage_names_the_place_and_the_cause(load, line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(f"{SMALL}    {line}\n")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stf.steps=1", "Did you mean 'sft'?"),
        ("sft.stepz=1", "--set sft.stepz: stages.sft.stepz: unknown key. Did you mean 'steps'?"),
        ("sft.steps", "KEY=VALUE"),
        ("sft.data.3.limit=1", "not a position in a list of 1"),
        ("name=../outside", "becomes a folder name"),
        ("model=no such folder", "neither an existing folder nor a Hub id"),
        ("sft=null", "stages"),
        ("stages.dop=null", "nothing of this name is inherited"),
        ("eval.tasks.gsm8k=", "For defaults, write {}"),
        ("sft.stepz=null", "Did you mean 'steps'?"),
        ("eval.release.stop.min=0.9", "takes no min"),
        ("eval.tasks.needle.lengths=4", "must exceed max_new_tokens"),
        ("stages.export={kind: sft, data: a.jsonl}", "cannot be named 'export'"),
        ("stages.grpo={data: a.jsonl, rewards: [maths]}", "Did you mean 'math'"),
        ("stages.grpo={data: a.jsonl, rewards: math, group_size: 1}", "at least 2"),
        ("sft.data=[{path: a.jsonl, weight: 1}, b.jsonl]", "every source a weight"),
        ("eval.tasks.needle.lenghts=[9]", "Did you mean 'lengths'?"),
    ],
)
def test_a_bad_set_names_the_cause(load, assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(SMALL, assignment)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same_recipe(load, encoding):
    assert load(SMALL.replace("\n", "\r\n").encode(encoding)) == load(SMALL)


def test_extends_merges_mappings_and_null_removes(load):
    recipe = load("extends: 2b\nstages:\n  sft: {steps: 5}\n  dpo: null\neval: {tasks: {mmlu: null}}")
    sft = recipe.stages["sft"]
    assert (recipe.name, "dpo" in recipe.stages, recipe.parent("grpo")) == ("mine", False, "reasoning")
    assert (sft.steps, sft.epochs, sft.batch_size) == (5, None, 128)
    assert "mmlu" not in recipe.eval.tasks and "gsm8k" in recipe.eval.tasks


def test_suites_lie_under_the_recipe_s_own_tasks(load):
    recipe = load(SMALL + "eval: {suites: [maths, coding], tasks: {gsm8k: {limit: 5}}, release: {aime: null}}")
    gsm8k = recipe.eval.tasks["gsm8k"]
    assert (list(recipe.eval.tasks), gsm8k.limit, gsm8k.max_new_tokens) == (["gsm8k", "humaneval"], 5, 1024)
    assert list(recipe.eval.release) == ["gsm8k", "math500", "humaneval"]
    assert "modes" not in load_recipe("2b", ["eval.tasks.modes=null"]).eval.tasks
    with pytest.raises(InputError, match="Did you mean 'maths'"):
        load(SMALL + "eval: {suites: math}")


@pytest.mark.parametrize(
    ("written", "sets"),
    [
        ("", ["eval.suites=[maths]"]),
        ("", ["eval={suites: maths}"]),
        ("", ["eval.suites=[maths]", "eval.tasks.modes=null", "eval.release.gpqa=null"]),
        ("", ["eval.tasks.reasoning=null", "eval.suites=[maths]"]),
        ("eval: {suites: [maths]}", []),
        ("eval: {suites: [maths], tasks: {modes: null}}", ["eval.tasks.reasoning=null"]),
        ("eval: {tasks: {mmlu: {limit: 3}, ruler: null}, release: {gpqa: {}}}", ["eval.suites=[maths]"]),
    ],
)
def test_what_is_inherited_of_a_suite_s_tasks_goes_with_the_suite(load, written, sets):
    evaluation = load(f"extends: 9b\n{written}", *sets).eval
    assert (list(evaluation.tasks), list(evaluation.release)) == (["gsm8k"], ["gsm8k", "math500", "aime"])


def test_other_tasks_stay_when_the_suites_change(load):
    own = "extends: 9b\neval: {tasks: {piqa: {limit: 7}, gsm8k: {limit: 5}}}"
    tasks = load(own, "eval.tasks.mmlu.limit=3", "eval.suites=[maths, reasoning]").eval.tasks
    limits = {name: task.limit for name, task in tasks.items()}
    assert limits == {"gsm8k": 5, "modes": 64, "reasoning": 400, "piqa": 7, "mmlu": 3}
    assert tasks["modes"].since == "reasoning"
    assert load("extends: 35b-a3b", "eval.suites=[reasoning]").eval.tasks["modes"].since == "first"


@pytest.mark.parametrize("name", ["2b", "9b", "9b-eu", "35b-a3b", "branches"])
def test_gpqa_which_is_gated_is_scored_only_on_request(name):
    assert "gpqa" not in load_recipe(name).eval.release
    assert load_recipe(name, ["eval.release.gpqa=null"]) == load_recipe(name)
    assert load_recipe(name, ["eval.release.gpqa={}"]).eval.release["gpqa"].task == "gpqa_diamond_cot_zeroshot"


def test_9b_is_released_beside_qwen_s_own_and_runs_no_generated_code():
    evaluation = load_recipe("9b").eval
    assert evaluation.references == {"qwen": "Qwen/Qwen3.5-9B"}
    assert {"mmlu_pro", "math500", "aime", "ifeval", "identity"} <= evaluation.release.keys()
    tasks = [*evaluation.tasks.values(), *evaluation.release.values()]
    assert "code" not in {reward.kind for task in tasks for reward in task.graders}
    assert evaluation.tasks["ruler"].lengths_within(262144) == [4096, 16384, 65536, 262144]


def test_the_european_variant_gates_each_language_that_it_trains():
    recipe = load_recipe("9b-eu")
    languages = {source.language for source in recipe.stages["sft"].data} - {None}
    assert len(languages) == 12 and recipe.model == load_recipe("9b").model
    assert {f"{skill}-{code}" for code in languages for skill in ("reads", "writes")} <= recipe.eval.tasks.keys()


def test_set_replaces_epochs_by_steps_and_reaches_into_lists():
    sft = load_recipe("2b", ["sft.steps=20", "sft.data.0.limit=7"]).stages["sft"]
    assert (sft.steps, sft.epochs, sft.data[0].limit, sft.data[0].hub) == (20, None, 7, "allenai/Dolci-Instruct-SFT")


def test_a_path_starts_where_it_was_written(load, tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/common.yaml").write_text(SMALL)
    monkeypatch.chdir(ROOT)
    recipe = load("extends: parts/common.yaml\nstages: {dpo: {data: pairs.jsonl}}", "eval.tasks.mine.data=t.jsonl")
    paths = [owner.data[0].path for owner in (*recipe.stages.values(), recipe.eval.tasks["mine"])]
    assert paths == [str(tmp_path / "parts/rows.jsonl"), str(tmp_path / "pairs.jsonl"), str(ROOT / "t.jsonl")]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "aliases"),
        ("a: &a [*a]", "nested|unknown key"),
        ("#" * 200_000, "larger"),
        ("", "key: value"),
        ("extends: mine.yaml", "neither a file"),
        ("extends: 2B", "Did you mean '2b'"),
        (b"name: \xe4", "UTF-8"),
        (BOMB + "? *a11\n: 1", "aliases"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 60)),
            "aliases",
        ),
        (f"a: &a {'x' * 40_000}\nb: [{'*a,' * 9000}]", "aliases"),
        ("[" * 40_000, "nested"),
        (f"extends: [{'2b,' * 9000}]", "extends more than"),
    ],
    ids=range(12),
)
def test_what_is_no_recipe_is_refused(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_recipes_cannot_extend_each_other(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: mine.yaml")
    with pytest.raises(InputError, match="extends itself"):
        load("extends: other.yaml")


def test_sites_extend_and_take_set(tmp_path):
    (tmp_path / "lab.yaml").write_text("extends: container\nworkdir: scratch")
    site = load_site(str(tmp_path / "lab.yaml"), ["site.env.OMP_NUM_THREADS=2", "sft.steps=1"])
    assert (site.container, site.workdir, site.env) == ("always", str(tmp_path / "scratch"), {"OMP_NUM_THREADS": "2"})
    assert all(load_site(path.stem).name == path.stem for path in shipped.SITES.glob("*.yaml"))
    with pytest.raises(InputError, match="Did you mean 'binds'"):
        load_site("local", ["site.bind=[/x]"])
