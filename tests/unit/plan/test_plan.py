import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from posttrain.data import toy
from posttrain.plan.plan import make_plan
from posttrain.plan.resources import KNOWN_DIMS
from posttrain.recipe.load import load_recipe
from posttrain.recipe.schema import Recipe
from posttrain.store.kinds import STEP_KINDS
from support.commands import make
from support.files import ROOT, write_rows
from support.plan_cases import planned


def changed(project, *sets):
    before, after = project.plan(), project.plan(*sets)
    return {name for name in after if name not in before or before[name]["key"] != after[name]["key"]}


CARD = {"export.card"}  # It names the run and its files.
AFTER_DPO = {"dpo.train", "dpo.eval", "dpo.gate", "grpo.train", "grpo.eval", "grpo.gate", "export"} | CARD
GATES = {"sft.gate", "dpo.gate", "grpo.gate", "export"} | CARD


@pytest.mark.parametrize(
    ("assignment", "steps"),
    [
        ("dpo.learning_rate=2e-3", AFTER_DPO),
        ("dpo.trl.adam_beta1=0.5", AFTER_DPO),
        ("dpo.steps=3", AFTER_DPO | {"dpo.reference"}),
        ("dpo.max_length=99", AFTER_DPO | {"dpo.reference", "dpo.prepare"}),
        ("dpo.data.0.limit=20", AFTER_DPO | {"dpo.reference", "dpo.prepare"}),
        ("gates.strict=true", GATES),
        ("eval.tasks.copy.min=0.5", GATES),
        (
            "eval.tasks.copy.limit=4",
            GATES | {"eval.prepare", "eval.prepare-second", "base.eval", "sft.eval", "dpo.eval", "grpo.eval"},
        ),
        ("eval.tasks.copy={second_data: test.jsonl, second_limit: 4}", GATES | {"eval.prepare-second"}),
        ("sft={save_every: 1, micro_batch_tokens: 9, pack: true, resources: {nodes: 2, time: 24h}}", set()),
        ("sft.warmup=0.03", set()),
        ("sft.max_repeats=500", set()),
        ("name=other", CARD),
        ("grpo.rewards.0.timeout=99", set()),
    ],
)
def test_a_change_alters_its_own_keys_and_those_after_it(project, assignment, steps):
    assert changed(project, assignment) == steps


@pytest.mark.parametrize("assignment", ["grpo.rewards=choice", "grpo.max_new_tokens=5", "grpo.thinking=true", "seed=1"])
def test_settings_that_data_shares_with_training_alter_the_training_key(project, assignment):
    assert "grpo.train" in changed(project, assignment)


@pytest.mark.parametrize("name", ["tiny", "2b", "branches-tiny"])
def test_the_recipe_in_a_lock_gives_the_keys_that_it_was_run_with(name, tmp_path):
    recipe = load_recipe(name)
    stored = Recipe.model_validate(json.loads(json.dumps(recipe.dump(exclude_none=True))))
    assert [each.key for each in make_plan(stored, tmp_path).steps] == [
        s.key for s in make_plan(recipe, tmp_path).steps
    ]


def test_a_file_counts_by_its_content_and_not_its_name(project):
    (project.folder / "moved.jsonl").write_bytes((project.folder / "dpo.jsonl").read_bytes())
    assert changed(project, "dpo.data=moved.jsonl") == CARD
    write_rows(project.folder / "moved.jsonl", toy.rows("dpo")[:23])
    assert changed(project, "dpo.data=moved.jsonl") >= AFTER_DPO


def test_keys_stay_the_same_from_version_to_version(project, monkeypatch):
    """If this fails, an upgrade would discard users' results. Only a raised revision may do that."""
    for kind, revision in {"prepare": 2, "prepare_eval": 3, "grpo": 2}.items():  # Before they were raised
        monkeypatch.setitem(STEP_KINDS, kind, replace(STEP_KINDS[kind], revision=revision))
    sets = [
        "model=owner/name@" + "a" * 40,
        *(f"{name}.data=[{{hub: a/{name}, revision: {'b' * 40}}}]" for name in ("sft", "dpo", "grpo")),
    ]
    assert project.plan(*sets)["grpo.train"]["id"] == "grpo-c58b52538d7c89182f6a"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sft.data=absent.jsonl", "absent.jsonl does not exist"),
        ("eval.tasks.copy.data=absent.jsonl", "absent.jsonl does not exist"),
        ("sft.data=~absent.jsonl", "~absent.jsonl does not exist"),
        ("eval.tasks.copy.kind=preference", "no `chosen` and `rejected`"),
        ("model=./absent", "absent does not exist"),
        ("model=.", "no config.json"),
        ("sft.batch_size=23", "batch_size is 23, but only 22 rows"),
        ("sft.max_length=5000", "context is 4096"),
        ("grpo.max_length=4", "leaves no room for a prompt"),
        ("dpo.data=sft.jsonl", "no `chosen` and `rejected`"),
        ("sft.data.0.where={answer: fi}", "none that `where` keeps"),
        ("sft.data.0.where={lang: fi}", "no column 'lang'"),
        ("eval.tasks.needle.lengths=[8192]", "context is 4096"),
    ],
)
def test_plan_finds_what_could_not_run(project, assignment, message):
    outcome = project.run(assignment, command="plan", expect=2)
    assert message in outcome.err and "Traceback" not in outcome.err
    assert not (project.folder / "work").exists()


def test_all_data_is_prepared_before_any_evaluation_or_training(project):
    kinds = [step["kind"] for step in project.plan().values()]
    assert set(kinds[: kinds.index("eval")]) == {"fetch_model", "fetch_data", "prepare", "prepare_eval"}
    assert "prepare" not in kinds[kinds.index("eval") :]


def test_until_keeps_what_the_stage_and_its_gate_need(project):
    assert {step["stage"] for step in project.plan(options=["--until", "dpo"]).values()} == {
        "base",
        "eval",
        "sft",
        "dpo",
    }
    assert list(project.plan(options=["--until", "dpo"]))[-1] == "dpo.gate"
    assert "sft.train" not in project.plan("dpo.from=base", options=["--until", "dpo"])
    assert "Did you mean 'dpo'" in project.run(options=["--until", "dop"], command="plan", expect=2).err


def test_simpo_needs_no_reference(project):
    assert "dpo.reference" in project.plan() and "dpo.reference" not in project.plan("dpo.loss=simpo")


def test_init_writes_a_recipe_that_plans_and_overwrites_nothing(project):
    assert project("init").status == project("plan", "recipe.yaml").status == 0
    (project.folder / "recipe.yaml").write_text("mine")
    assert project("init").status == 2
    assert (project.folder / "recipe.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments",
    [["plan", "tiny"], ["plan", "9b"], ["plan", "small.yaml"], ["plan", "2b", "--site", "lumi"], ["--help"]],
)
def test_the_host_side_needs_neither_training_libraries_nor_the_network(project, arguments):
    barred = ["torch", "transformers", "trl", "datasets", "numpy", "pyarrow", "huggingface_hub"]
    script = f"import sys; sys.modules.update(dict.fromkeys({barred})); from posttrain.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_make_passes_text_as_text(project, tmp_path):
    name = "it's $(shell touch made) `touch ran`, é.jsonl"
    (tmp_path / "sft.jsonl").rename(tmp_path / name)
    variables = [
        "DRY=1",
        "VERBOSE=1",
        f"RECIPE={tmp_path}/small.yaml",
        f"WORKDIR={tmp_path}/a b",
        f'SET="sft.data={tmp_path / name}" sft.steps=3',
    ]
    done = make("sft", *variables)
    assert project.plan(f"sft.data={name}", "sft.steps=3")["sft.train"]["key"][:12] in done.stdout
    assert not (ROOT / "made").exists() and not (ROOT / "ran").exists()


@pytest.mark.parametrize("name", ["SET", "RECIPE", "WORKDIR", "SITE", "ACCOUNT"])
def test_make_refuses_a_line_break(tmp_path, name):
    assert "holds a line break" in make("sft", "DRY=1", f"{name}=a\ntouch {tmp_path}/ran\n#", expect=2).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["..", ".", "../x", "a/../../x", "/x", "", "-x", "a b", "a\n", "$(x)", "x" * 300])
def test_a_run_s_name_cannot_leave_the_work_folder(project, name):
    assert "name" in project.run(f"name={json.dumps(name)}", expect=2).err
    assert not (project.folder / "work/runs").exists()


@pytest.mark.parametrize(("name", "parameters"), [("0.8B", 752_393_024), ("2B", 1_881_825_088), ("9B", 8_953_803_264)])
def test_the_known_shapes_have_the_published_sizes(name, parameters):
    assert KNOWN_DIMS[f"Qwen/Qwen3.5-{name}-Base"].parameters == pytest.approx(parameters, rel=1e-3)


@pytest.mark.parametrize("recipe", ["2b", "9b"])
def test_the_shipped_recipes_fit_lumi_at_32768_tokens(project, recipe):
    estimates = planned(project, recipe, "--site", "lumi")
    assert {load_recipe(recipe).stages[stage].max_length for stage in ("sft", "dpo")} == {32768}
    for each in estimates.values():
        assert each["peak_memory_gib"] < 64 and "assumed" in each["basis"]
        assert each["gpu_hours"] == pytest.approx(each["hours"] * each["devices"] / 2)


@pytest.mark.parametrize(
    "change",
    [
        "sft={max_length: 262144, offload_activations: false, resources: {context_parallel: 1}}",
        "sft={max_length: 131072, gradient_checkpointing: false}",
        "sft.micro_batch_tokens=600000",
    ],
)
def test_what_plan_says_would_fit_does(project, change):
    asked = ["2b", "--site", "lumi", "--until", "sft", "--set", change]
    refused = project("plan", *asked)
    ways = re.findall("`(.*?)`", refused.err)
    assert refused.status == 2 and "stages.sft needs about" in refused.err and ways
    for way in ways:
        assert planned(project, *asked, "--set", f"sft={{{way}}}")["sft"]["peak_memory_gib"] <= 64


def test_a_smaller_device_keeps_fewer_activations(project):
    asked = ["2b", "--site", "lumi", "--set", "sft.max_length=2048", "--until", "sft"]
    large, small = (planned(project, *asked, "--set", f"site.slurm.node.gpu_memory={size}")["sft"] for size in (64, 24))
    kept = [each["micro_batch_tokens"] * each["layout"]["kept_layers"] for each in (small, large)]
    assert kept[0] < kept[1] and small["peak_memory_gib"] < 24


@pytest.mark.parametrize("change", ["sft.sequence_parallel=2", "sft.trl.parallelism_config={sp_size: 2}"])
def test_keys_that_ask_for_sequence_parallelism_are_refused(project, change):
    assert change.partition("=")[0] in project.run(change, command="plan", expect=2).err
