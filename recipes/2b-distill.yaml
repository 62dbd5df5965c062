# Qwen3.5-2B-Base learns from its post-trained sibling. docs/recipes.md argues each setting. It has never been run.
extends: 2b

stages:
  # `sft` and `reasoning` are those of 2b, so a work folder that holds them computes only what follows.
  dpo: null
  grpo: null
  tool-sft: null
  tools: null
  safety: null
  merge: null
  distill: &distill
    teacher: Qwen/Qwen3.5-2B
    backend: verl
    data: [{hub: allenai/Dolci-Instruct-RL}]  # A teacher needs no verifier, so the chat prompts count too.
    thinking: true
    max_length: 18432
    max_new_tokens: 16384
    max_lag: 3
    batch_size: 128
    group_size: 4
    steps: 200
    learning_rate: 1e-5
    validate_every: 25
    save_every: 10
  distill-tools:                         # A sampled reply would only ever be a conversation's last, and so never a call.
    teacher: Qwen/Qwen3.5-2B
    replies: stored
    data: [{hub: allenai/Dolci-Instruct-SFT-Tool-Use, revision: dc042846f0f2de0f15eedae3d6ced04223ed47eb, every: 8}]
    max_length: 32768
    batch_size: 128
    learning_rate: 3e-6
  distill-chat:                          # With thinking off, and with harmful requests among the prompts.
    <<: *distill
    data:
      - hub: allenai/Dolci-Instruct-SFT
        revision: bd3c8f3a9b2cc5a9682e44b96ddd0bb2ff027221
        every: 100
        where: {messages.content: {not_matches: "(?i)\\b(?:OLMo|Ai2)\\b"}}
      - {hub: allenai/coconot, config: original, every: 4}
    thinking: false
    max_length: 8192
    max_new_tokens: 4096
    max_lag: 1
    batch_size: 64
    steps: 100
