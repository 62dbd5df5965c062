import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data import toy
from posttrain.inference.generate import generate
from posttrain.inference.replies import Replies
from posttrain.model import fusion
from posttrain.model.forward import ModelRunner, token_logps
from posttrain.model.load import load_model
from posttrain.recipe.stages import Dpo
from posttrain.steps.train import compute_reference
from posttrain.store.checkpoints import KeptCheckpoints
from posttrain.store.results import Store, WorkFolder
from posttrain.store.runs import Run
from posttrain.train.algorithms import algorithm_for, dpo
from posttrain.train.context import BatchSampler
from posttrain.utils.errors import InputError, PausedError
from posttrain.worker.context import Context
from support.files import flip_a_bit, read_rows
from support.messages import user
from support.tensors import same_weights, weights
from support.training import Killed, curve, killed_at, make_job, make_trainer, sample, train


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_resumed_equals_unbroken(base, tmp_path, even_length_reward, kind, lora):
    settings = {"kind": kind, "batch_size": 2, "epochs": 3, "save_every": 2, "learning_rate": 1e-3, "lora": lora}
    settings |= {"schedule": "cosine", "warmup": 0.25, "gradient_checkpointing": True}
    settings |= {"group_size": 2} if kind == "grpo" else {}
    train(tmp_path / "unbroken", base, **settings)
    # These leave a checkpoint at the end of an epoch and one within an epoch, each with a later metrics line.
    for last in (5, 7):
        with pytest.raises(Killed):
            train(tmp_path / "broken", base, progress=killed_at(last), **settings)
    assert train(tmp_path / "broken", base, **settings)["resumed_after"] == 6
    assert [line["step"] for line in curve(tmp_path / "broken")] == list(range(1, 13))
    assert curve(tmp_path / "broken") == curve(tmp_path / "unbroken")
    assert same_weights(tmp_path / "broken/out/model", tmp_path / "unbroken/out/model")
    assert not same_weights(tmp_path / "broken/out/model", base)


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_a_pause_keeps_the_last_finished_step_also_while_sampling(base, tmp_path, even_length_reward, kind):
    settings = {"batch_size": 2, "steps": 4, "learning_rate": 1e-3} | ({"group_size": 2} if kind == "grpo" else {})
    train(tmp_path / "unbroken", base, kind, **settings)
    job = make_job(tmp_path / "paused", base, toy.rows(kind)[:8], kind, **settings)
    # The second question comes after SFT's second update, and the fifth in the sampling of GRPO's third.
    answers = iter([False] * (1 if kind == "sft" else 4) + [True])
    with pytest.raises(PausedError, match="after update 2"):
        make_trainer(replace(job, must_pause=answers.__next__), base).fit(tmp_path / "paused/out")
    assert train(tmp_path / "paused", base, kind, **settings)["resumed_after"] == 2
    assert same_weights(tmp_path / "paused/out/model", tmp_path / "unbroken/out/model")


@pytest.mark.parametrize("step", [2, 4])
def test_a_pause_while_grpo_validates_loses_neither_the_step_nor_its_validation(
    base, tmp_path, even_length_reward, step
):
    def attempt(name, pausing=False):
        settings = {"batch_size": 2, "steps": 4, "learning_rate": 1e-3, "group_size": 2, "validate_every": 2}
        job = make_job(tmp_path / name, base, toy.rows("grpo")[:8], "grpo", **settings)
        job.data.validation = [0, 1]
        trainer = make_trainer(replace(job, must_pause=lambda: pausing and trainer.done == step), base)
        return trainer.fit(tmp_path / name / "out")

    attempt("unbroken")
    with pytest.raises(PausedError, match=f"after update {step}"):
        attempt("paused", pausing=True)
    assert "val_reward" not in read_rows(tmp_path / "paused/scratch/metrics.jsonl")[-1]
    assert attempt("paused")["resumed_after"] == step
    assert curve(tmp_path / "paused") == curve(tmp_path / "unbroken")
    assert same_weights(tmp_path / "paused/out/model", tmp_path / "unbroken/out/model")


DAMAGE = {
    "none": lambda folder: None,
    "truncated": lambda folder: next(folder.glob("*.distcp")).write_bytes(b"half"),
    "one bit": lambda folder: flip_a_bit(next(folder.glob("*.distcp"))),
    "a lost file": lambda folder: (folder / ".metadata").unlink(),
    "its list of files": lambda folder: (folder / "checkpoint.json").write_bytes(bytes(40)),
    "a name in that list": lambda folder: (path := folder / "checkpoint.json").write_text(
        "scheduler.qt".join(path.read_text().rsplit("scheduler.pt", 1))
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_resuming_takes_the_newest_sound_checkpoint(llama, tmp_path, damage):
    settings = {"steps": 4, "save_every": 2, "batch_size": 2}
    train(tmp_path, llama, **settings)
    (tmp_path / "out").rename(tmp_path / "first")
    DAMAGE[damage](tmp_path / "scratch/checkpoint-4")
    assert train(tmp_path, llama, **settings)["resumed_after"] == (4 if damage == "none" else 2)
    assert same_weights(tmp_path / "out/model", tmp_path / "first/model")
    assert len(curve(tmp_path)) == 4


@pytest.mark.parametrize(("kept", "pattern"), [("checkpoints", "*.safetensors"), ("states", "*.distcp")])
def test_a_kept_checkpoint_that_was_damaged_between_attempts_is_not_published(llama, tmp_path, kept, pattern):
    def attempt():
        job = make_job(tmp_path, llama, toy.rows("sft")[:8], steps=4, save_every=1, keep_every=1, batch_size=2)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return make_trainer(replace(job, keep=KeptCheckpoints(states=[1])), llama).fit(tmp_path / "out")

    attempt()
    assert attempt()["resumed_after"] == 4
    flip_a_bit(next((damaged := tmp_path / "scratch" / kept / "checkpoint-1").glob(pattern)))
    with pytest.raises(InputError, match=f"{kept}/checkpoint-1 was changed or damaged"):
        attempt()
    shutil.rmtree(damaged)
    assert attempt()["resumed_after"] == 4


def test_each_epoch_holds_every_row_once_in_a_new_order(base, tmp_path):
    order = BatchSampler(
        list(range(8)), make_job(tmp_path, base, toy.rows("sft")[:1], batch_size=2, epochs=3).stage, seed=0
    )
    rows = [row for step in order for row in step]
    epochs = [tuple(rows[start : start + 8]) for start in (0, 8, 16)]
    assert len(order) == 12 and len(set(epochs)) == 3
    assert all(sorted(epoch) == list(range(8)) for epoch in epochs)


@pytest.mark.parametrize("lora", [None, True], ids=["full", "lora"])
def test_small_updates_add_up(base, tmp_path, lora):
    settings = {"steps": 100 if lora is None else 2, "batch_size": 1, "learning_rate": 1e-6, "schedule": "constant"}
    trainer = make_trainer(make_job(tmp_path, base, toy.rows("sft")[:1], warmup=0, lora=lora, **settings), base)
    trained = [parameter for parameter in trainer.learner.model.parameters() if parameter.requires_grad]
    before = trained[0].detach().clone()
    trainer.train()
    moments = [tensor for state in trainer.learner.optimizer.state.values() for tensor in state.values()]
    assert {tensor.dtype for tensor in trained + moments} == {torch.float32}
    large = before.abs() > 0.02  # Here bf16 steps by more than 1e-4.
    assert (trained[0] - before)[large].abs().median().item() == pytest.approx(settings["steps"] * 1e-6, rel=0.1)


@pytest.mark.parametrize("family", ["base", "llama"])
def test_lora_learns_a_stop_token_that_the_base_never_used(request, family, tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(request.getfixturevalue(family), folder)
    renderer = Renderer(folder)
    turn_end = renderer.stop_ids[0]
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in [name for name in tensors if name.endswith(("lm_head.weight", "embed_tokens.weight"))]:
            tensors[name][turn_end] = tensors[name][2:7] = tensors[name][2].clone()
        save_file(tensors, path)
    rows = [{"question": "Hi", "answer": "Yes"}]
    train(tmp_path, folder, rows=rows, lora=True, steps=80, batch_size=1, learning_rate=1e-2)
    model, prompt = load_model(tmp_path / "out/model"), renderer.prompt([user("Hi")])
    reply = generate(model, [prompt], renderer.stop_ids, 8)[0]
    assert renderer.encoder.decode(reply) == "Yes" + renderer.turn_end
    # Level with five other tokens, it could never pass one in six.
    assert token_logps(model, [TokenSequence.of(prompt + reply[:-1], reply[-1:])])[0].exp() > 0.5


def test_a_saved_model_holds_its_adapter_in_every_kind_of_layer(base, tmp_path):
    job = make_job(tmp_path, base, toy.rows("sft")[:8], lora=True, steps=3, learning_rate=1e-2)
    trainer, sequence = make_trainer(job, base), job.data[0].sequences
    make_trainer(job, base).fit(tmp_path / "out")
    assert trainer.resume() == 3
    adapted = token_logps(trainer.learner.model.eval(), sequence)[0]
    saved, untrained = (token_logps(load_model(folder), sequence)[0] for folder in (tmp_path / "out/model", base))
    assert (saved - adapted).abs().max() < 0.02 < 0.5 < (saved - untrained).abs().max()
    before, after = weights(base), weights(tmp_path / "out/model")
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert {"in_proj_qkv", "out_proj", "q_proj", "down_proj", "embed_tokens"} <= changed


def test_grpo_trains_on_the_very_ids_that_it_sampled(base, tmp_path, even_length_reward, monkeypatch):
    job = make_job(tmp_path, base, toy.rows("grpo")[:1], "grpo", group_size=2, batch_size=1, max_new_tokens=6)
    trainer, (turn_end, text_end) = make_trainer(job, base), job.renderer.stop_ids
    # Letter by letter, where the tokenizer would use one token for the word.
    spelled = [id for letter in "Copy" for id in job.renderer.plain(letter)]
    prompt, score, seen = job.data[0].sequences[0].ids, trainer.learner.forward.score, []
    sampled = [[*spelled, turn_end, text_end], [spelled[0], *5 * [text_end]]]
    forced = iter(zip(*sampled, strict=True))
    monkeypatch.setattr(Replies, "_draw", lambda self, *_: torch.tensor(next(forced))[self.rows])
    monkeypatch.setattr(
        trainer.learner.forward, "score", lambda trees, *rest: seen.extend(trees[0].sequences) or score(trees, *rest)
    )
    trainer.update()
    assert seen == [TokenSequence.of(prompt, [*spelled, turn_end]), TokenSequence.of(prompt, [spelled[0], text_end])]


def test_trl_options_take_effect(base, tmp_path):
    job = make_job(tmp_path, base, toy.rows("grpo")[:1], "grpo", batch_size=1, trl={"top_k": 1, "adam_beta2": 0.5})
    trainer = make_trainer(job, base)
    assert len({tuple(reply.ids) for reply in sample(trainer, [[5, 6]] * 8)}) == 1
    assert trainer.learner.optimizer.defaults["betas"][1] == 0.5


def test_full_determinism_is_honoured(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    try:
        make_trainer(make_job(tmp_path, llama, toy.rows("sft")[:1], trl={"full_determinism": True}), llama)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_dpo_s_reference_is_as_deterministic_as_its_training(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    job = make_job(tmp_path, llama, toy.rows("dpo")[:1], "dpo", trl={"full_determinism": True})
    try:
        dpo.write_reference(ModelRunner(load_model(llama)), algorithm_for(job), tmp_path)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_dpo_s_reference_and_its_training_report_a_region_that_does_not_compile(llama, tmp_path):
    warnings = []
    job = replace(make_job(tmp_path, llama, toy.rows("dpo")[:1], "dpo"), warn=warnings.append)
    with fusion.compiled_by(lambda function: None):
        dpo.write_reference(ModelRunner(load_model(llama)), algorithm_for(job), tmp_path)
        assert [each.split()[2] for each in warnings] == ["softmax"]
        make_trainer(job, llama).update()
    assert [each.split()[2] for each in warnings] == ["softmax", "softmax_gradient"]


def test_a_kind_without_an_algorithm_trains_as_the_kind_that_it_extends(llama, tmp_path):
    class Variant(Dpo):
        pass

    job = make_job(tmp_path, llama, toy.rows("dpo")[:1], "dpo")
    stage = Variant.model_validate(job.stage.dump(exclude_none=True))
    assert type(algorithm_for(replace(job, stage=stage))) is dpo.DpoAlgorithm


def test_reference_log_probs_are_the_same_after_a_resume(base, tmp_path, monkeypatch):
    monkeypatch.setattr(dpo, "PAIRS_PER_SAVE", 3)
    job = make_job(tmp_path, base, toy.rows("dpo")[:8], "dpo")
    shutil.copytree(base, tmp_path / "model")

    run = Run(Store(tmp_path), "run")

    def compute(name, progress=lambda *_: None):
        settings = {"stage": job.stage.dump(exclude_none=True), "seed": 0}
        context = Context(settings, {"data": tmp_path, "model": tmp_path}, WorkFolder(tmp_path / name), run)
        context.work.begin({})
        context.progress = progress
        compute_reference(context)
        return dpo.read_reference(context.out)

    with pytest.raises(Killed):
        compute("broken", killed_at(6))
    seen = []
    assert compute("broken", lambda done, *_: seen.append(done)) == compute("unbroken")
    assert min(seen) > 3
