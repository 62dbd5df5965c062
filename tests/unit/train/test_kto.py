"""KTO's rows, its loss against TRL's trainer, and what training with it does."""

from dataclasses import replace

import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from posttrain.chat.render import TokenSequence
from posttrain.data.examples import Example
from posttrain.data.normalise import normalise
from posttrain.model.forward import ModelRunner, token_logps
from posttrain.model.load import load_model
from posttrain.sizing.layout import Layout
from posttrain.train.algorithms import algorithm_for
from posttrain.train.algorithms.dpo import write_reference
from posttrain.train.algorithms.kto import kto_parts, mismatched
from posttrain.train.learner import accumulate
from posttrain.utils.errors import RowError
from support.messages import user
from support.tensors import assert_same_gradient, gradient, same_weights
from support.training import Killed, curve, killed_at, make_job, make_trainer

REPLY = {"role": "assistant", "content": "A"}
ROWS = [{"prompt": f"Copy {n}", "completion": "no" if n % 4 else "12", "label": not n % 4} for n in range(8)]


@pytest.mark.parametrize(
    ("more", "desirable"),
    [
        *(
            ({"label": value}, True)
            for value in (True, 1, 1.0, "TRUE", "wahr", "up", "Thumbs Up", "👍🏽", "+1", "good")
        ),
        *(({"label": value}, False) for value in (False, 0, -1, "false", "down", "thumbs-down", "👎", "dislike")),
        ({"kto_tag": False, "label": "maths"}, False),
        ({"feedback": "positive"}, True),
        ({"label": 0, "feedback": "It was far too long."}, False),
        ({"feedback": "Too long.", "vote": "down"}, False),
        ({"label": "maths", "thumbs": "up"}, True),
    ],
)
def test_a_label_is_read_however_it_is_spelled(more, desirable):
    expected = {"prompt": [user("Q")], "completion": [REPLY], "desirable": desirable}
    assert normalise({"prompt": "Q", "completion": "A"} | more, "feedback") == expected
    assert normalise({"messages": [user("Q"), REPLY]} | more, "feedback") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "completion": "A"}, "no `label`"),
        ({"prompt": "Q", "completion": "A", "label": 4}, "neither good nor bad"),
        ({"prompt": "Q", "completion": "A", "kto_tag": True, "thumbs_up": False}, "disagree"),
        ({"prompt": "Q", "completion": "A", "label": 1, "vote": -1}, "disagree"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "for a `dpo` stage"),
        ({"messages": [user("Q"), REPLY, user("More")], "label": True}, "no reply follows"),
    ],
)
def test_a_row_whose_verdict_is_in_doubt_is_dropped(row, cause):
    with pytest.raises(RowError, match=cause):
        normalise(row, "feedback")


def padded(sequences, prefix=""):
    columns = zip(*((each.ids, [1] * len(each.ids), each.mask) for each in sequences), strict=True)
    tensors = (pad_sequence([torch.tensor(row).long() for row in rows], True) for rows in columns)
    return dict(
        zip((prefix + name for name in ("input_ids", "attention_mask", "completion_mask")), tensors, strict=True)
    )


@pytest.mark.parametrize("layout", [(Layout(1), True), (Layout(4096), True), (Layout(4096), False)])
@pytest.mark.parametrize("moved", [2.0, -2.0], ids=["with a baseline", "clamped"])
def test_the_loss_equals_trl_s_however_the_batch_is_split(base, renderer, tmp_path, layout, moved):
    model, labels = load_model(base, training=True), [True, False, False]
    own = [Example([TokenSequence.of([5 + n, 6, 7], list(range(20 * n + 9, 22 * n + 12)))]) for n in range(3)]
    others = [mismatched(own[n], own[n - 1], 64) for n in range(3)]
    assert others[1] == TokenSequence.of([6, 6, 7], [9, 10, 11])
    pairs = [
        Example([*one.sequences, two], 1, {"desirable": good})
        for one, two, good in zip(own, others, labels, strict=True)
    ]
    now = torch.tensor([[token_logps(model, [each])[0].sum() for each in pair.sequences] for pair in pairs])
    reference = now - torch.tensor([[1, moved], [-3, moved + 1], [0.5, moved - 1]])

    def parts():
        return kto_parts(ModelRunner(model, *layout), pairs, reference.tolist(), 0.3, {True: 2, False: 1})

    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    config = trl.KTOConfig(str(tmp_path), beta=0.3, desirable_weight=2, per_device_train_batch_size=3, **options)
    data = Dataset.from_list([{"prompt": "a", "completion": " b", "label": good} for good in labels])
    trainer = trl.KTOTrainer(model, load_model(base), config, train_dataset=data, processing_class=renderer.tokenizer)
    trainer.precompute_ref_logps = True
    inputs = padded([each.sequences[0] for each in own]) | padded(others, "KL_") | {"label": torch.tensor(labels)}
    theirs = trainer.compute_loss(model, inputs | {"ref_logps": reference[:, 0], "ref_KL_logps": reference[:, 1]})
    assert_same_gradient(gradient(model, parts()), gradient(model, [{"loss": theirs}]))
    assert accumulate(parts())["kl"] == pytest.approx(max(0, moved), abs=1e-4)


def test_good_replies_gain_and_bad_ones_lose_and_resumed_equals_unbroken(base, tmp_path):
    def attempt(name, progress=lambda *_: None):
        settings = {"batch_size": 4, "steps": 6, "save_every": 2, "learning_rate": 1e-3}
        job = make_job(tmp_path / name, base, ROWS, "kto", **settings)
        write_reference(ModelRunner(load_model(base)), algorithm_for(job), tmp_path / name)
        trainer = make_trainer(replace(job, progress=progress, inputs={"reference": tmp_path / name}), base)
        assert trainer.algorithm.label_weights == {True: 3, False: 1}
        return job, trainer.fit(tmp_path / name / "out")

    job, _ = attempt("unbroken")
    assert curve(tmp_path / "unbroken")[0]["margin"] == pytest.approx(0, abs=1e-5)
    before, after = load_model(base), load_model(tmp_path / "unbroken/out/model")
    moves = [
        sum(token_logps(after, job.data[n].sequences)[0] - token_logps(before, job.data[n].sequences)[0])
        for n in range(8)
    ]
    assert [move > 0 for move in moves] == [row["label"] for row in ROWS]
    with pytest.raises(Killed):
        attempt("broken", killed_at(5))
    assert attempt("broken")[1]["resumed_after"] == 4
    assert same_weights(tmp_path / "broken/out/model", tmp_path / "unbroken/out/model")
