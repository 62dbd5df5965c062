# Qwen3.5-2B on the Dolci data. docs/recipes.md argues each setting. This recipe has never been run.
model: Qwen/Qwen3.5-2B-Base

stages:
  sft:
    data:
      - hub: allenai/Dolci-Instruct-SFT
        revision: bd3c8f3a9b2cc5a9682e44b96ddd0bb2ff027221
        where:
          # Rows that would teach the model that it is OLMo, ChatGPT or another, or who else made it.
          messages.content: &another_name
            not_matches: "\\bOLMo\\b|\\b(?i:I am|I['’]m|my name is|you are|you['’]re|as)\\b,? (?:called |named )?\\**\
              (?:Olmo|T[uü]lu|ChatGPT|GPT-?\\d|Claude\\b(?! [A-Z])|Gemini,|Gemma,|Llama|DeepSeek|Qwen|Open ?Assistant)|\
              \\b(?i:I was|I am|I['’]m|you are|as an?)\\b[^.\\n]{0,60}\\b(?:developed|trained|created|built|made) by \
              (?:the )?(?:OpenAI|Anthropic|Google|Meta\\b|Ai2|AI2|Allen Institute|DeepSeek|Alibaba|Mistral|LAION)"
      # 8K to 64K tokens a row, about a tenth of the stage's tokens. It declares no licence.
      - {hub: zai-org/LongAlign-10k, revision: 12f17c4baff1001f0d44c4f8feab09ee2ee8c6dc}
    max_length: 32768
    batch_size: 128
    epochs: 1
    learning_rate: 2e-5
    warmup: 0.03
    validate_every: 500
    save_every: 250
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
    backend: verl                        # `trl` needs no vllm image, and has one device
    data:
      - hub: allenai/Dolci-Instruct-RL
        where:
          dataset: [math, ifeval]        # the others need a judge or a place to run code
          ground_truth:                  # constraints that AllenAI added to IFEval's, and lm-eval cannot check
            not_matches: "['\"](?:copy|new|paragraphs|first_word|last_word|count|letters):\\w+['\"]|\
              :(?:sentence_hyphens|square_brackets|bigram_wrapping|punctuation_dot|punctuation_exclamation|\
              no_adjacent_consecutive|word_once|word_count_different_numbers|exclude_word_harder|palindrome|\
              keyword_specific_position|start_end)\\b"
    rewards: [math, ifeval]
    max_length: 4096
    max_new_tokens: 2048
    batch_size: 64
    group_size: 8
    steps: 200
    learning_rate: 1e-6
    warmup: 0
    validation: 64
    validate_every: 25
    save_every: 10

eval:
  batch_tokens: 65536
  tasks:
    gsm8k: {metric: "exact_match,flexible-extract", max_new_tokens: 1024}
    mmlu: {shots: 5, limit: 50}          # 50 items of each of its 57 subjects
    arc_challenge: {metric: acc_norm}
    needle: {lengths: [4096, 32768, 131072, 262144], limit: 64}
    stop: {limit: 64, max_new_tokens: 1024, min: 0.9}

gates:
  tolerance: 0.02
