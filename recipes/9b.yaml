# The 2b pipeline on Qwen3.5-9B, at the lower rates that peers use for this size. It has never been run.
extends: 2b
model: Qwen/Qwen3.5-9B-Base

stages:
  sft: {learning_rate: 1e-5, offload_activations: true, resources: {nodes: 2}}
  dpo: {learning_rate: 5e-7, offload_activations: true, resources: {nodes: 2}}
  grpo: {lora: true, learning_rate: 1e-5}  # With LoRA, the stage also fits TRL's one device.
