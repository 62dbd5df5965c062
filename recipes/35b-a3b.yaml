# SFT and GRPO of the 2b recipe on a mixture of experts. It has never been run; docs/rl.md explains it.
# Each stage has the nodes on which `plan` finds the fewest GPU-hours. More would mostly add communication.
extends: 2b
model: Qwen/Qwen3.5-35B-A3B-Base

stages:
  # Each device of a node holds an eighth of the experts, which is the default of resources.expert_parallel.
  sft:
    learning_rate: 1e-5
    router: balanced
    resources: {nodes: 2}
  grpo:
    router: frozen                       # A router that moves makes sampler and learner choose other experts.
    thinking: false                      # No stage here teaches reasoning, so its replies stay short.
    max_length: 4096
    max_new_tokens: 2048
    overlong: {tokens: 512}
    max_lag: 0
    verl: {tensor_model_parallel_size: 4}
    resources: {nodes: 4}
  reasoning: null
  dpo: null
  tool-sft: null
  tools: null
  safety: null
  merge: null

eval:
  suites: [knowledge, maths, instructions, long-context]
  # On several GPUs, each question would read its document again.
  tasks: {ruler: {questions: 1, limit: 256}}
  release: {ruler: {questions: 1, limit: 400}}
  references: {qwen: Qwen/Qwen3.5-35B-A3B}
  engine: vllm
  resources: {tensor_parallel: 4}
