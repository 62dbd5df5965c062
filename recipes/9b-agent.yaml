# Qwen3.5-9B learns to fix repositories on R2E-Gym. docs/agents.md argues each setting. It has never been run.
model: Qwen/Qwen3.5-9B

stages:
  agent:
    kind: grpo
    backend: verl
    data: [{hub: R2E-Gym/R2E-Gym-Subset, every: 8}]  # Each task has an image of its own, which is fetched once.
    max_dropped: 0.2
    tools: &tools [{kind: sandbox, timeout: 90, episode_timeout: 1200}]
    max_turns: 50
    max_length: 65536
    max_new_tokens: 2048
    mask_truncated: true
    algorithm: dr_grpo
    batch_size: 32
    group_size: 8
    retire_at: 1
    steps: 100
    learning_rate: 1e-6
    warmup: 0
    validation: 16
    validate_every: 20
    save_every: 2
    health: {max_masked: 0.8, max_no_verdict: 0.1}  # At first, many episodes run out of turns.
    resources: {nodes: 4}

eval:
  suites: [knowledge, instructions, tools, safety, long-context]
  tasks:
    swe-gym:                             # These are other repositories than R2E-Gym's, apart from pandas.
      data: [{hub: SWE-Gym/SWE-Gym, every: 24, where: {repo: {not: pandas-dev/pandas}}}]
      tools: *tools
      max_turns: 50
      max_length: 65536
      max_new_tokens: 2048
      second_limit: 0
  batch_tokens: 65536
