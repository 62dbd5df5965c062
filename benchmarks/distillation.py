"""Let SmolLM2-360M-Instruct teach SmolLM2-135M, on the student's own replies and by SFT on the teacher's.

    python benchmarks/distillation.py WORKDIR --prompts ALPACA.json --ifeval IFEVAL.jsonl [--rates 1e-4 3e-4]

Both ways make as many updates, on as many reply tokens. The held-out KL divergence is computed here, from
transformers' own logits, and not by the code that trains.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
UPDATES, PROMPTS, GROUP, REPLY_TOKENS, HELD_OUT = 32, 8, 2, 64, 64
# Only rows of up to this many characters are used, so that two CPU cores can afford whole replies.
MAX_PROMPT, MAX_REPLY = 200, 330


def posttrain(workdir: Path, *words: str) -> None:
    command = [sys.executable, "-m", "posttrain", *words, "--site=local", f"--workdir={workdir}"]
    subprocess.run(command, stdout=sys.stderr, check=True)


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def split_prompts(alpaca: Path, training: Path) -> list[str]:
    """Write the training prompts, and return the held-out ones."""
    rows = [row for row in json.loads(alpaca.read_text()) if len(row["output"]) <= MAX_REPLY]
    asked = dict.fromkeys(f"{row['instruction']}\n\n{row['input']}".strip() for row in rows)
    prompts = [prompt for prompt in asked if len(prompt) <= MAX_PROMPT]
    training.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts[HELD_OUT:]))
    return prompts[:HELD_OUT]


def write_student(folder: Path) -> None:
    """Give the base the teacher's chat template, so that the teacher reads the same prompts in both ways."""
    if not folder.exists():
        tokenizer = AutoTokenizer.from_pretrained(STUDENT)
        tokenizer.chat_template = AutoTokenizer.from_pretrained(TEACHER).chat_template
        AutoModelForCausalLM.from_pretrained(STUDENT).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


@torch.no_grad()
def held_out_kl(folder: Path, prompts: list[str]) -> str:
    """Give the mean reverse KL divergence over the tokens of the student's own replies, and its standard error."""
    student, teacher = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (folder, TEACHER))
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    chats, stops = [[{"role": "user", "content": prompt}] for prompt in prompts], [0, tokenizer.eos_token_id]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": REPLY_TOKENS, "eos_token_id": stops}
    replies = student.generate(**inputs, **sampling, pad_token_id=0)[:, inputs["input_ids"].shape[1] :].tolist()
    found = []
    for ids, mask, reply in zip(inputs["input_ids"], inputs["attention_mask"], replies, strict=True):
        length = next((place + 1 for place, token in enumerate(reply) if token in stops), len(reply))
        row = torch.tensor([ids[mask.bool()].tolist() + reply[: length - 1]])
        own, theirs = (model(row, logits_to_keep=length).logits[0].log_softmax(-1) for model in (student, teacher))
        found.append(((own.exp() * (own - theirs)).sum().item(), length))
    mean, tokens = sum(total for total, _ in found) / sum(n for _, n in found), statistics.fmean(n for _, n in found)
    error = statistics.stdev(total - mean * length for total, length in found) / tokens / len(found) ** 0.5
    return f"{mean:.3f} +- {error:.3f}"


def train(workdir: Path, name: str, stage: dict[str, Any], tasks: dict[str, Any]) -> Path:
    common = {"steps": UPDATES, "warmup": 0.1, "schedule": "linear", "validation": 0, "gradient_checkpointing": False}
    recipe = {"model": str(workdir / "student"), "stages": {"stage": stage | common}, "export": False}
    recipe |= {"eval": {"tasks": tasks, "base_prompt": "chat", "batch_tokens": 16384}, "gates": {"tolerance": 1}}
    (path := workdir / f"{name}.yaml").write_text(json.dumps(recipe))
    posttrain(workdir, "run", str(path))
    return workdir / "runs" / name / "stage"


def report(name: str, folder: Path, model: Path, held_out: list[str], tokens: float) -> None:
    scores = json.loads((folder / "eval.json").read_text())["scores"]
    shown = ", ".join(f"{task} {score['mean']:.0%}" for task, score in scores.items())
    print(f"{name}: {tokens:,.0f} reply tokens, held-out KL {held_out_kl(model, held_out)}, {shown}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workdir", type=lambda text: Path(text).resolve())
    for name in ("--prompts", "--ifeval"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-4])
    options = parser.parse_args()
    (workdir := options.workdir).mkdir(parents=True, exist_ok=True)
    prompts, traces = workdir / "prompts.jsonl", workdir / "traces.jsonl"
    held_out = split_prompts(options.prompts, prompts)
    write_student(workdir / "student")
    tasks = {"instructions": {"data": str(options.ifeval), "reward": "ifeval", "limit": 100, "max_new_tokens": 96}}
    tasks["instructions"] |= {"kind": "answers", "shots": 0, "second_limit": 0}
    lengths = {"group_size": GROUP, "max_new_tokens": REPLY_TOKENS}
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    for rate in options.rates:
        stage = {"kind": "distill", "teacher": TEACHER, "data": str(prompts), "batch_size": PROMPTS} | lengths
        folder = train(workdir, f"distill-{rate:g}", stage | {"learning_rate": rate}, tasks)
        tokens = sum(line["sampled_tokens"] for line in read_lines(folder / "metrics.jsonl"))
        if rate == options.rates[0]:
            report("base", folder.with_name("base"), workdir / "student", held_out, 0)
        report(f"distill at {rate:g}", folder, folder / "model", held_out, tokens)
        sampling = [f"--{key.replace('_', '-')}={value}" for key, value in lengths.items()]
        posttrain(workdir, "generate", TEACHER, str(prompts), f"--out={traces}", *sampling)
        mean = statistics.fmean(len(tokenizer.encode(row["messages"][-1]["content"])) + 1 for row in read_lines(traces))
        stage = {
            "kind": "sft",
            "data": str(traces),
            "batch_size": round(tokens / mean / UPDATES),
            "learning_rate": rate,
        }
        folder = train(workdir, f"sft-{rate:g}", stage, tasks)
        tokens = sum(line["tokens"] for line in read_lines(folder / "metrics.jsonl"))
        report(f"SFT at {rate:g}", folder, folder / "model", held_out, tokens)


if __name__ == "__main__":
    main()
