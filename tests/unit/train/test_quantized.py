"""Adapters on an NF4 base, vectors before the prompt, and demonstrations."""

import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from posttrain.chat.render import TokenSequence
from posttrain.data.examples import demonstration_ids
from posttrain.inference.generate import sample
from posttrain.inference.rollout import Sampling
from posttrain.model.forward import ModelRunner
from posttrain.model.kernels.hooks import Kernels, install_kernels
from posttrain.model.load import load_model
from posttrain.model.prefixes import install_prefixes
from posttrain.recipe.stages import Grpo
from posttrain.sizing.dims import LoadOptions
from posttrain.utils.errors import RowError
from support.families import make_model
from support.messages import user
from support.quantized_cases import WIDTH, small, workload
from support.training import make_job, make_trainer

__all__ = ["small", "workload"]  # These are fixtures, which pytest finds by name.


def test_the_base_is_held_in_four_bits(small):
    model = load_model(small, loading=LoadOptions(quantized=True))
    matrix = model.model.layers[0].mlp.up_proj.weight
    assert matrix.quant_state.quant_type == "nf4" and matrix.nbytes == WIDTH * 64 // 2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prefix_is_computed_once_for_a_group_and_equals_its_vectors_as_embeddings(tmp_path, family):
    plain, model, vectors = make_model(family), make_model(family), torch.randn(40, 32)
    save_file({"v": vectors[None]}, tmp_path / "v.safetensors")
    install_kernels(model, Kernels())
    install_prefixes(model, (tmp_path / "v.safetensors",), 0)
    prompt, passed = [-1] * 40 + [5, 6, 7], []
    model.model.layers[0].register_forward_pre_hook(lambda _, given: passed.append(given[0].shape[:2].numel()))

    rollouts = sample(model, [prompt] * 4, Sampling([1], 6, 0.75))
    assert sum(passed) <= 42 + 4 * 6 and len({tuple(each.ids) for each in rollouts}) > 1
    sequences, passed[:] = [TokenSequence.of(prompt, each.ids) for each in rollouts], []
    forward = ModelRunner(model)
    learned = forward.score(forward.trees(sequences), 0.75).logps
    assert sum(passed) <= 43 + 4 * 5

    exact = []
    for each in rollouts:
        embedded = torch.cat([vectors, plain.get_input_embeddings()(torch.tensor([5, 6, 7, *each.ids]))])
        logps = (plain(inputs_embeds=embedded[None]).logits[0, 42:-1] / 0.75).log_softmax(-1)
        exact += logps.gather(1, torch.tensor(each.ids)[:, None])[:, 0].tolist()
    assert [logp for each in rollouts for logp in each.logps] == pytest.approx(exact, abs=1e-4)
    assert learned.tolist() == pytest.approx(exact, abs=1e-4)
    padded = ModelRunner(model, pack=False)
    assert padded.score(padded.trees(sequences), 0.75).logps.tolist() == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("given", "replies"),
    [
        (["1", " ", 2], ["1", "2"]),
        ('[ "1",\n "2" ]', ["1", "2"]),
        ("['1']", ["1"]),
        ("1", ["1"]),
        ("[1] 2", ["[1] 2"]),
        ("[]", None),
        (["1 " * 30], None),
    ],
)
def test_demonstrations_are_read_however_a_file_holds_them(renderer, given, replies):
    stage = Grpo(kind="grpo", data=[{"path": "x"}], rewards=["math"], demonstrations=1, max_new_tokens=16)
    with nullcontext() if replies else pytest.raises(RowError, match="fewer than 1"):
        found = demonstration_ids({"prompt": [user("?")]}, {"demonstrations": given}, stage.rollouts, renderer)
        assert [renderer.encoder.decode(ids) for ids in found] == [f"{reply}<|im_end|>" for reply in replies]


def test_a_demonstration_is_learned_and_counts_in_no_figure_of_the_model_s_own(base, tmp_path, renderer):
    ids = [*renderer.encoder.encode("7"), renderer.stop_ids[0]]
    job = make_job(
        tmp_path, base, [{"prompt": "Say 7", "answer": "7"}], "grpo", demonstrations=1, batch_size=1, learning_rate=1e-4
    )
    job.data.dataset = job.data.dataset.map(
        lambda row: {"row": json.dumps(json.loads(row["row"]) | {"demonstrations": [ids]})}
    )
    trainer = make_trainer(job, base)
    sequence, forward = TokenSequence.of(job.data[0].sequences[0].ids, ids), trainer.learner.forward
    with torch.no_grad():
        before = forward.score(forward.trees([sequence])).logps.sum()
    metrics, transcripts = trainer.update()
    assert (metrics["reward"], metrics["demonstration_reward"], metrics["masked"]) == (0, 1, 0)
    assert metrics["logprob_error"] == pytest.approx(1, abs=1e-4)
    assert [reply.get("demonstration", False) for reply in transcripts[0]["replies"]] == [False] * 7 + [True]
    assert forward.score(forward.trees([sequence])).logps.sum() > before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("grpo.backend=verl", "with `quantize`, GRPO runs on `backend: trl`"),
        ("grpo.lora=false", "the stage needs `lora`"),
        ("grpo.demonstrations=6", "fewer than group_size"),
        ("eval.engine=vllm", "cannot be vllm"),
        ("stages.merge={last: 2, every: 1}", "cannot be merged"),
        ("stages.more={kind: sft, data: sft.jsonl, lora: {rank: 4}}", "one rank and alpha"),
        ("stages.dpo={data: {path: dpo.jsonl, prefixes: vectors}}", "`prefixes` are for SFT and GRPO"),
        ("grpo.data.0.prefixes=nowhere", "nowhere does not exist"),
        ("adapter=vectors", "is not a LoRA adapter"),
    ],
)
def test_what_cannot_work_is_refused_by_plan(workload, setting, message):
    assert message in workload.run(setting, command="plan", expect=2).err


def test_plan_says_what_of_the_70b_workload_fits_in_64_gib(workload):
    judge = "grpo.rewards.0.model=mine"
    sets = [
        f"{owner}.data.0={{path: {name}.jsonl, prefixes: vectors, held_out: null}}"
        for owner, name in (("grpo", "train"), ("eval.tasks.held-out", "held"))
    ]

    def plan(*more):
        words = [word for text in (judge, *sets, *more) for word in ("--set", text)]
        return workload("plan", "70b-nf4", "--site", "lumi", "--account", "p", "--json", *words)

    (estimate,) = json.loads(plan().out)["estimates"]
    assert estimate["devices"] == 8 and 45 < estimate["peak_memory_gib"] < 64
    assert "It would fit with any of: `offload_activations: true`" in plan("grpo.offload_activations=false").err
