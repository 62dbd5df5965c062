"""From adapters to their vectors, to a model that has learned to read them."""

import json

import torch
from safetensors.torch import save_file

from posttrain.steps.vectors import write_vectors
from support.files import write_rows
from support.llama import write_llama

WIDTH = 64


def write_adapter(folder, meaning):
    """Write an adapter whose strongest direction is near `meaning`."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2}))
    down = torch.stack([meaning + 0.2 * torch.randn(WIDTH), 0.2 * torch.randn(WIDTH)])
    tensors = {
        f"base_model.model.model.layers.0.self_attn.{name}_proj.lora_{side}.weight": values
        for name in "qkv"
        for side, values in (("A", down.clone()), ("B", torch.randn(WIDTH, 2)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def test_a_model_learns_to_tell_adapters_apart_by_their_directions_and_goes_on_in_grpo(warm):
    write_llama(warm.folder / "reader", WIDTH, layers=4)
    torch.manual_seed(0)
    meanings = torch.randn(2, WIDTH) + 5 * torch.eye(2, WIDTH)
    adapters = {str(index): write_adapter(warm.folder / str(index), meanings[index % 2]) for index in range(60)}
    write_vectors(adapters, str(warm.folder / "vectors"), 2, None)
    rows = [{"prefix": f"{index}.safetensors", "prompt": "?", "answer": "ab"[index % 2]} for index in range(60)]
    write_rows(warm.folder / "train.jsonl", rows[:40])
    write_rows(warm.folder / "held.jsonl", rows[40:])
    train, held = ({"path": f"{name}.jsonl", "prefixes": "vectors", "inject": "residual"} for name in ("train", "held"))
    sft = {"data": [train], "steps": 80, "batch_size": 8, "learning_rate": 2e-3, "validation": 0}
    grpo = {"data": [train], "steps": 1, "batch_size": 4, "group_size": 2, "max_new_tokens": 2, "validation": 0}
    grpo |= {"rewards": ["odd.py"], "resources": {"devices": 2}, "health": {"ignore": ["no_variance", "entropy"]}}
    task = {"data": [held], "reward": "exact", "max_new_tokens": 4}
    recipe = {"model": "./reader", "stages": {"sft": sft, "grpo": grpo}, "eval": {"tasks": {"held": task}}}
    (warm.folder / "small.yaml").write_text(json.dumps(recipe | {"export": False}))
    warm.run()
    scores = {name: found["held"]["mean"] for name, found in warm.status()["scores"].items()}
    assert scores["base"] < 0.6 and min(scores["sft"], scores["grpo"]) >= 0.95
