"""This runs llama.cpp's converter, and records what the model predicts so that the host can check the result."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from posttrain.chat.render import Renderer
from posttrain.inference.generate import generate
from posttrain.model.load import Model, load_model, mixed_precision
from posttrain.sizing.dims import context_length
from posttrain.utils.errors import StepError

TOKENS, LIKELIEST = 12, 10
# The last is long, since wrong rotary settings show only at a distance.
QUESTIONS = (
    "What is the capital of Finland?",
    "Übersetze ins Französische: Hyvää yötä, 世界! 😀",
    "def area(r):\n    return 3.14159 * r ** 2\n\nWhat's area(12)?",
    " ".join(f"Locker {number} holds {number * 37 % 101} keys." for number in range(40)) + " What does locker 3 hold?",
)


def convert(converter: str, folder: str, out: str, name: str) -> None:
    command = [sys.executable, converter, folder, "--outfile", out, "--outtype", "auto", "--model-name", name]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        said = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
        raise StepError(f"llama.cpp's converter failed: {said}\nA newer llama.cpp may know this model or tokenizer.")
    model, renderer, room = load_model(Path(folder)), Renderer(Path(folder)), context_length(Path(folder)) or 2**31
    texts = [renderer.prompt_text([{"role": "user", "content": question}]) for question in QUESTIONS]
    probes: list[dict[str, Any]] = [{"text": text, "ids": renderer.encoder.encode(text)} for text in texts]
    print(
        json.dumps([probe | _continued(model, probe["ids"]) for probe in probes if len(probe["ids"]) + TOKENS < room])
    )


@torch.no_grad()
def _continued(model: Model, prompt: Any) -> dict[str, Any]:
    """Return the greedy continuation, and the likeliest tokens with their log-probs at each of its places."""
    (reply,) = generate(model, [prompt], [model.get_input_embeddings().num_embeddings - 1], TOKENS)
    with mixed_precision():
        logits = model(torch.tensor([prompt + reply[:-1]], device=model.device), use_cache=False).logits
    logps, ids = logits[0, -len(reply) :].float().log_softmax(-1).topk(LIKELIEST)
    return {"reply": reply, "likeliest": ids.tolist(), "logps": logps.tolist()}
