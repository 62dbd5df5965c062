# The 2b-distill pipeline on Qwen3.5-9B, whose `sft` and `reasoning` are those of 9b. It has never been run.
extends: 2b-distill
model: Qwen/Qwen3.5-9B-Base

stages:
  sft: {learning_rate: 1e-5, resources: {nodes: 2}}
  reasoning: {learning_rate: 5e-6, resources: {nodes: 2}}
  distill: &distill {teacher: Qwen/Qwen3.5-9B, resources: {nodes: 2}}
  distill-tools: {<<: *distill, learning_rate: 2e-6}
  distill-chat: *distill

eval:
  references: {qwen: Qwen/Qwen3.5-9B}
