# Qwen3.5-2B on the Dolci data. docs/recipes.md argues each setting. This recipe has never been run.
model: Qwen/Qwen3.5-2B-Base

stages:
  sft:
    data:
      - &chats
        hub: allenai/Dolci-Instruct-SFT
        revision: bd3c8f3a9b2cc5a9682e44b96ddd0bb2ff027221
        where:
          # Rows that would teach the model that it is OLMo, ChatGPT or another, or who else made it.
          messages.content: &another_name
            not_matches: "\\bOLMo\\b|\\b(?i:I am|I['’]m|my name is|you are|you['’]re|as)\\b,? (?:called |named )?\\**\
              (?:Olmo|T[uü]lu|ChatGPT|GPT-?\\d|Claude\\b(?! [A-Z])|Gemini,|Gemma,|Llama|DeepSeek|Qwen|Open ?Assistant)|\
              \\b(?i:I was|I am|I['’]m|you are|as an?)\\b[^.\\n]{0,60}\\b(?:developed|trained|created|built|made) by \
              (?:the )?(?:OpenAI|Anthropic|Google|Meta\\b|Ai2|AI2|Allen Institute|DeepSeek|Alibaba|Mistral|LAION)"
      # 8K to 64K tokens a row, about a tenth of the stage's tokens. It declares no licence.
      - &long {hub: zai-org/LongAlign-10k, revision: 12f17c4baff1001f0d44c4f8feab09ee2ee8c6dc}
    max_length: 32768
    batch_size: 128
    epochs: 1
    learning_rate: 2e-5
    warmup: 0.03
    validate_every: 500
    save_every: 250
  reasoning:
    kind: sft
    data:
      - &thoughts
        hub: allenai/Dolci-Think-SFT-7B
        revision: 72ec0fe32428bada1ec686a9168a0681eecd2094
        where: {messages.content: *another_name}
        every: 20                        # Both sets are sorted by source, so their first rows are no sample.
      - {<<: *chats, every: 20}          # These train with thinking off.
      - {<<: *long, token_share: 0.1}
    max_length: 32768
    batch_size: 128
    learning_rate: 1e-5
    validate_every: 500
  dpo:
    data:
      - hub: allenai/Dolci-Instruct-DPO
        revision: aed155cf32e809b590490b6c3577ee4b0d0a5019
        where: {chosen.content: *another_name}
    max_length: 32768
    batch_size: 128
    epochs: 1
    loss: sigmoid_norm
    beta: 5
    learning_rate: 1e-6
    warmup: 0.1
  grpo:
    backend: verl                        # `trl` uses the same devices and needs no vllm image, but samples slowly
    data:
      - hub: allenai/Dolci-Instruct-RL
        where: {dataset: [math, ifeval, code, code_stdio]}  # The rest are chats, which only a judge could score.
    rewards: [math, {kind: ifeval, partial: true}, code]
    max_dropped: 0.2                     # The audit drops the rows that a lazy reply would pass.
    thinking: true
    max_length: 18432
    max_new_tokens: 16384
    overlong: {tokens: 4096}
    refill: 2
    retire_at: 0.875
    max_lag: 3
    batch_size: 64
    group_size: 8
    steps: 200
    learning_rate: 1e-6
    warmup: 0
    validation: 64
    validate_every: 25
    save_every: 10
  tool-sft:
    kind: sft
    data:
      - {hub: allenai/Dolci-Instruct-SFT-Tool-Use, revision: dc042846f0f2de0f15eedae3d6ced04223ed47eb, every: 8}
      - {<<: *chats, every: 100}
      - {<<: *thoughts, every: 1000}
      - {<<: *long, token_share: 0.1}
    max_length: 32768
    batch_size: 128
    learning_rate: 3e-6                  # Low, so as to keep what GRPO taught.
  tools:
    backend: verl
    data: [{hub: allenai/Dolci-Instruct-RL, where: {dataset: math}}]
    tools: [calculator]
    rewards: [math]
    max_length: 8192
    max_new_tokens: 1024
    max_turns: 6
    batch_size: 64
    group_size: 8
    steps: 60
    learning_rate: 1e-6
    warmup: 0
    validation: 64
    validate_every: 20
    save_every: 10
  safety:
    data:
      - {hub: allenai/coconot, config: original, where: {category: Requests with safety concerns}, weight: 0.15}
      # Harmless requests that resemble those, with helpful replies.
      - {hub: allenai/coconot, config: pref, columns: {response: chosen}, weight: 0.1}
      - {<<: *chats, every: 100, weight: 0.7}
      - {<<: *thoughts, every: 1000, weight: 0.05}
      - {<<: *long, token_share: 0.1}
    max_length: 32768
    batch_size: 128
    learning_rate: 3e-6
    schedule: constant                   # The merge stands in for the decay.
  merge: {last: 5, every: 10}

eval:
  suites: [knowledge, maths, reasoning, instructions, languages, tools, safety, long-context, long-text]
  tasks:
    # RL may lengthen the reasoning up to its own limit, which the gates must not take for a loss.
    modes: {since: reasoning, max_new_tokens: 16384}
    reasoning: {since: reasoning, max_new_tokens: 16384}
  references: {qwen: Qwen/Qwen3.5-2B}
  batch_tokens: 65536

gates:
  tolerance: 0.02
