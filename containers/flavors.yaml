# What the images are made from. After a change here or in pyproject.toml, run `make lock`.

# What each image holds besides posttrain's `local` extra.
images:
  train: []
  # veRL imports the last without declaring it. Later versions of Megatron-Core need Python 3.12.
  vllm: ["megatron-core==0.16.1", "verl==0.9.1", "TransferQueue==0.1.11", "hydra-core>=1.3", "ray", "cachetools"]
  # lm-eval's math extra and veRL's Hydra need different ANTLR runtimes, so they never share an image.
  eval: ["lm-eval[math,ruler]", "ray"]

# `platform` is what the base provides and no install may replace.
flavors:
  rocm6:
    python: "3.12"
    sif: /appl/local/laifs/containers/lumi-multitorch-u24r64f21m43t29-20261123_101228/lumi-multitorch-full-u24r64f21m43t29-20261123_101228.sif
    sha256: 326a887ae321c47d008142a5e02b11728d22d10899c8cd1b86f3b0a14ddbe5fc
    docker: docker://lumiaifactory/lumi-multitorch:full-u24r64f21m43t29-20260319_153422
    docker_is_older: true
    platform:
      torch: 2.9.1
      torchvision: 0.24.1
      torchaudio: 2.9.1
      triton: 3.5.1
      pytorch-triton-rocm: 3.5.1
      flash-attn: 2.8.4
      causal-conv1d: 1.6.1
      bitsandbytes: 0.49.2
      numpy: 2.2.6
      setuptools: 79.0.1
    # TRL and accelerate import any vLLM or DeepSpeed that they find, and the base's are for transformers 4.
    # veRL does the same with Megatron, and Megatron with apex and Transformer Engine. No lock holds the base's.
    remove: [vllm, llmcompressor, deepspeed, megatron-core, apex, transformer-engine]
    vllm: 0.19.1
    build_vllm: true
    # Triton's v3.6.0, the tag that this vLLM's cmake/external_projects/triton_kernels.cmake would clone.
    triton_kernels: {repository: "https://github.com/triton-lang/triton.git", commit: 7c56a5e40f7fd928dfd5c72902d5def0097db73a}
    # fla-core is flash-linear-attention's kernels, without its models.
    # vLLM leaves FastAPI uncapped, and 0.137 breaks its server. Older pip and certifi trust a compromised root.
    also: ["fla-core==0.5.2", "pip>=26.2.2", "certifi>=2026.10.19"]
    limits: ["fastapi<0.137"]

  rocm7:
    python: "3.12"
    sif: /appl/local/laifs/containers/lumi-multitorch-u24r72f21m50t211-20261028_090706/lumi-multitorch-full-u24r72f21m50t211-20261028_090706.sif
    sha256: 3ebb506cd91e1160744bd9a6933bd918638e6080543eec2090fca821aead0cb6
    docker: docker://lumiaifactory/lumi-multitorch:full-u24r72f21m50t211-20261028_090706
    platform:
      torch: 2.11.0
      torchvision: 0.26.0
      torchaudio: 2.11.0
      triton: 3.6.0
      triton-rocm: 3.6.0
      flash-attn: 2.8.3
      causal-conv1d: 1.6.2.post1
      bitsandbytes: 0.50.2
      numpy: 2.3.5
      setuptools: 79.0.1
      vllm: 0.26.0
    remove: [deepspeed, megatron-core, apex, transformer-engine]
    vllm: 0.26.0
    also: ["fla-core==0.5.2"]

  cpu:
    python: "3.11"
    docker: docker://debian:bookworm-slim
    platform:
      torch: 2.13.0+cpu
      setuptools: 79.0.1
