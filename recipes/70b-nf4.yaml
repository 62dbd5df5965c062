# Dr. GRPO with a ranking judge on a 4-bit 70B, which learns to describe a LoRA from 8,960 of its directions.
# Extend it with your own paths and judge. It has never been run at this size; docs/rl.md explains it.
model: meta-llama/Llama-3.3-70B-Instruct
quantize: nf4
# adapter: /path/to/adapter              # To go on with one. `lora` must then have its rank and alpha.

stages:
  grpo:
    data:
      - path: /path/to/train.jsonl       # id, prefix, prompt, answer
        prefixes: /path/to/vectors       # `posttrain vectors` makes them.
        inject: residual
        held_out: /path/to/held-out-ids.txt
    rewards:
      - &judge {kind: judge, model: JUDGE, base_url: "http://judge:8000/v1", mode: rank, workers: 32, retries: 4, timeout: 300}
    algorithm: dr_grpo
    batch_size: 32
    group_size: 16
    temperature: 0.75
    max_new_tokens: 250
    max_length: 9500
    steps: 80
    learning_rate: 7e-6
    warmup: 0
    clip_low: 0.2
    clip_high: 0.28
    max_grad_norm: 1
    validation: 0                        # Ranks within a group say nothing of progress. The evaluation does.
    save_every: 5
    keep_every: 5
    evaluate_checkpoints: true
    offload_activations: true

seed: 53

eval:
  tasks:
    held-out:
      data: [{path: /path/to/held-out.jsonl, prefixes: /path/to/vectors, inject: residual}]
      reward: {<<: *judge, mode: score}
      max_new_tokens: 250
    needle: {}
    stop: {}
