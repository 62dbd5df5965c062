# A tiny model learns a shell task of three turns, in real sandboxes. It needs Apptainer, and downloads one small image.
model: {generated: tiny, tool: bash, steps: 400}

stages:
  sft:                         # Most of these conversations write a 0 without looking, on purpose.
    data: [{generated: shell-sft}]
    deduplicate: false
    batch_size: 16
    steps: 240
    learning_rate: 6e-4
    warmup: 0.1
    gradient_checkpointing: false
  agent:
    kind: grpo
    data: [{generated: shell}]
    tools: &tools [{kind: sandbox, image: debian:12-slim, timeout: 30}]
    batch_size: 2
    group_size: 8
    max_new_tokens: 24
    temperature: 0.7           # At 1, so small a model misspells every other episode.
    steps: 12
    learning_rate: 6e-5
    schedule: linear
    warmup: 0
    validation: 0
    gradient_checkpointing: false

eval:
  tasks:
    shell: {data: [{generated: shell-test}], tools: *tools, max_new_tokens: 24, second_limit: 0}
