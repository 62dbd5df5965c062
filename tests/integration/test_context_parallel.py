"""Rows that are split between ranks, against the same batch on one rank."""

import random
from dataclasses import astuple
from typing import NamedTuple
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from posttrain.chat.render import TokenSequence
from posttrain.data.examples import Example
from posttrain.distributed.mesh import all_gather
from posttrain.model.experts import moe_blocks
from posttrain.model.forward import ModelRunner
from posttrain.model.gradients import reduce_gradients
from posttrain.model.kernels.hooks import install_kernels, linear_layers
from posttrain.model.packing import PrefixTree
from posttrain.model.precision import computing_in
from posttrain.model.prefixes import install_prefixes
from posttrain.model.routing import MoeModelRunner
from posttrain.model.shard import shard
from posttrain.recipe.stages import Dpo, Grpo
from posttrain.sizing.dims import TokenCounts
from posttrain.sizing.layout import Layout
from posttrain.train.algorithms.distill import stored_parts
from posttrain.train.algorithms.dpo import dpo_parts
from posttrain.train.algorithms.kto import kto_parts
from posttrain.train.algorithms.sft import sft_parts
from posttrain.train.learner import accumulate
from posttrain.train.policy_loss import PolicyBatch, Sample, policy_parts
from posttrain.train.teachers import Teachers
from support.families import OWN, SIZES, gradients
from support.packing_cases import PATHS, assert_exact, groups_of, on_a_cpu
from support.ranks import on_ranks

pytestmark = on_a_cpu
BUDGET = 24
DATA = [{"path": "unused"}]
# Two trees exceed the budget, and neither's length is even. The others are short.
GROUPS = groups_of(
    [(37, [9, 21], False), (3, [4, 2], False), (18, [6, 8], True), (2, [7, 9], False), (5, [3, 3], False)]
)
# Four ranks outnumber the key heads of both kinds of layer.
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def make_model(family, path="portable", lora=False, seed=0):
    torch.manual_seed(seed)
    own = OWN[family] | LAYERS | HEADS if family in OWN else {"num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | own))
    for layer in linear_layers(model):
        layer.A_log.data = torch.tensor([0.02, 1.0, 0.1, 0.3]).log()  # A state that fades at once would hide a leak.
        layer.layer_norm_epsilon = 1e-4  # As in `packing_cases.both`.
    install_kernels(model, PATHS[path])
    if lora:
        rows = {"model.embed_tokens": [2, 5]}
        config = LoraConfig(r=2, target_modules="all-linear", trainable_token_indices=rows, init_lora_weights=False)
        model = get_peft_model(model, config)
    return model.train()


def sft(forward, _):
    return sft_parts(forward, GROUPS, z_loss=0.01)


def one_scored_token(forward, _):
    return sft_parts(forward, [[TokenSequence.of(list(range(42)), [7])]])


def only_short_rows(forward, _):
    return sft_parts(forward, [GROUPS[1], *GROUPS[3:]])


def with_prefixes(forward, folder):
    install_prefixes(forward.model, (folder / "0", folder / "1"), 0)
    prompts = [27 * [-1] + [3, 4], 5 * [-2] + list(range(21)), 5 * [-2] + [9]]
    return sft_parts(forward, [[TokenSequence.of(prompt, [5, 6, 7])] for prompt in prompts])


def dpo(forward, _):
    stage = Dpo(kind="dpo", data=DATA, sft_weight=0.1, z_loss=0.01)
    return dpo_parts(forward, [Example(group, chosen=1) for group in GROUPS], len(GROUPS) * [(-20.0, -30.0)], stage)


def grpo(forward, _, kl=0.0):
    """The sampler is far off on the first reply of each group, which is therefore masked."""
    rng, reference = random.Random(0), None
    groups = [
        [
            Sample.of(each, rng.uniform(-1, 1), sum(each.mask) * [logp])
            for each, logp in zip(group, (-30, -4), strict=True)
        ]
        for group in GROUPS
    ]
    if kl:
        reference = ModelRunner(make_model("llama", seed=1).eval().requires_grad_(False), forward.layout)
        shard(reference.model, forward.layout)
    stage = Grpo(kind="grpo", data=DATA, rewards=["math"], kl=kl, mask_error_above=20)
    parts = policy_parts(forward, PolicyBatch(groups, 50), stage, reference)
    return ({"clipped": 0, "kl": 0} | part for part in parts)


def grpo_with_kl(forward, folder):
    return grpo(forward, folder, kl=0.5)


def teachers(forward):
    """One teacher has a head of its own, and the other's is tied."""
    models = [make_model(family, seed=1).eval().requires_grad_(False) for family in ("llama", "qwen3_5_text")]
    for model in models:
        shard(model, forward.layout)
    return [ModelRunner(model, forward.layout) for model in models]


def distill_stored(forward, _):
    return stored_parts(
        forward, [Example(own, row={"teacher": n % 2}) for n, own in enumerate(GROUPS)], teachers(forward)
    )


def distill_sampled(forward, _):
    groups = [
        [Sample.of(each, n - 2.0, sum(each.mask) * [-4], False, n % 2) for each in own] for n, own in enumerate(GROUPS)
    ]
    stage = Grpo(kind="grpo", data=DATA, rewards=["math"], mask_error_above=20, algorithm="gspo")
    return policy_parts(forward, PolicyBatch(groups, 10), stage, teachers=Teachers(teachers(forward), 2))


def kto(forward, _):
    pairs = [Example(group, 1, {"desirable": n % 2 == 0}) for n, group in enumerate(GROUPS)]
    return kto_parts(forward, pairs, len(GROUPS) * [(-40.0, -42.0)], 0.1, {True: 1, False: 1.5})


def users_own(forward, _):
    """This loss also scores trees of its own, whose lengths differ between the ranks."""
    trees = list(map(PrefixTree, GROUPS))
    for group, weight in forward.micro_batches(trees):
        own = [trees[index] for index in group]
        hinted = [
            PrefixTree([TokenSequence(20 * [1] + s.ids, 20 * [False] + s.mask) for s in t.sequences]) for t in own
        ]
        with torch.no_grad():
            teacher = forward.score(hinted).logps
        yield {"loss": weight * (forward.score(own).logps - teacher).square().sum() / 100}


class Case(NamedTuple):
    loss: object
    family: str = "qwen3_5_text"
    path: str = "portable"
    lora: bool = False
    checkpointing: bool = False
    learns: bool = True


CASES = {
    "sft": Case(sft, checkpointing=True),
    "validation": Case(sft, learns=False),
    "one scored token": Case(one_scored_token),
    "only short rows": Case(only_short_rows),
    "prefixes": Case(with_prefixes, lora=True, checkpointing=True),
    "dpo": Case(dpo, path="compiled"),
    "dpo on llama": Case(dpo, "llama", lora=True),
    "grpo": Case(grpo),
    "grpo with kl": Case(grpo_with_kl, checkpointing=True),
    "user's own": Case(users_own, "llama"),
    "mixture": Case(sft, "qwen3_5_moe_text", checkpointing=True),
    "dpo on a mixture": Case(dpo, "qwen3_5_moe_text"),
    "qwen3_next": Case(grpo, "qwen3_next"),
    "distill": Case(distill_sampled, checkpointing=True),
    "distill with lora": Case(distill_sampled, "llama", lora=True),
    "stored replies for a mixture": Case(distill_stored, "qwen3_5_moe_text"),
    "kto": Case(kto),
    "kto on a mixture": Case(kto, "qwen3_5_moe_text"),
}


def outcome(case, layout, folder):
    """Return the batch's metrics, its gradients, the work of all ranks, and the bytes that a rank exchanged."""
    model, exchange = make_model(case.family, case.path, case.lora), Mock(wraps=dist.all_to_all_single)
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward = MoeModelRunner(model, layout, True, 0.1) if moe_blocks(model) else ModelRunner(model, layout)
    shard(model, layout)
    with torch.set_grad_enabled(case.learns), patch.object(dist, "all_to_all_single", exchange):
        totals = accumulate(forward.with_routing(case.loss(forward, folder)))
    sent = sum(call.args[1].nbytes for call in exchange.call_args_list)
    reduce_gradients(model)
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients(model).items()}
    return dict(totals), found, sum(all_gather(forward.work), TokenCounts()), max(all_gather(sent))


def outcomes(runs, folder):
    return {(name, layout): outcome(CASES[name], layout, folder) for name, layout in runs}


def runs_of(names, **degrees):
    return [(name, Layout(BUDGET, **degrees)) for name in names]


# Four ranks are one group or two, and hold one copy of the weights, two, or four as a quantised model does.
RUNS = {
    2: runs_of([name for name in CASES if name != "user's own"], context=2),
    4: runs_of(["sft", "grpo", "mixture", "one scored token"], context=4)
    + runs_of(["dpo"], context=4, shard=2)
    + runs_of(["prefixes"], context=4, shard=1)
    + runs_of(["dpo", "grpo with kl", "one scored token", "user's own"], context=2)
    + runs_of(["sft", "mixture", "distill"], context=2, shard=2),
}


@pytest.mark.parametrize("ranks", RUNS)
def test_split_rows_give_one_rank_s_metrics_and_gradients(ranks, tmp_path):
    torch.manual_seed(0)  # With some prefixes, rounding alone exceeds the tolerance, even on one rank.
    for name, count in (("0", 27), ("1", 5)):
        save_file({"vectors": torch.randn(count, SIZES["hidden_size"])}, tmp_path / name)
    alone = {name: outcome(CASES[name], Layout(1000), tmp_path) for name in dict(RUNS[ranks])}
    for (name, layout), (totals, found, work, sent) in on_ranks(ranks, outcomes, RUNS[ranks], tmp_path)[-1].items():
        print(name, layout)  # It shows which run failed.
        expected, exact, needed, _ = alone[name]
        assert bool(sent) == (name != "only short rows")
        assert totals == pytest.approx(expected, rel=1e-5, abs=1e-6)
        if CASES[name].learns:
            assert_exact(found, exact)
        if CASES[name].loss in (sft, one_scored_token, only_short_rows):  # Each rank rounds its share of a tree.
            assert astuple(work) == pytest.approx(astuple(needed), abs=ranks)


def in_bf16(layout):
    with computing_in(torch.bfloat16):
        return outcome(Case(one_scored_token, checkpointing=True), layout, None)


def test_a_gpu_s_path_exchanges_bf16_once_each_way_around_a_layer_s_kernels():
    _, exact, _, _ = in_bf16(Layout(1000))
    _, found, _, sent = on_ranks(2, in_bf16, Layout(BUDGET, context=2))[0]
    found, exact = (torch.cat([side[name].flatten() for name in exact]) for side in (found, exact))
    assert (found - exact).norm() < 0.03 * exact.norm()
    # These are the channels of q, k, v and the output. The decay and the rate of each value head are fp32.
    linear, full, gates = 2 * 16 + 2 * 16 + 4 * 32 + 4 * 32, (4 + 2 + 2 + 4) * 16, 2 * 4
    tokens, passes = 42 // 2, len(["forward", "recomputed", "backward"])
    assert sent == tokens * passes * (2 * (linear + full) + 4 * gates)
