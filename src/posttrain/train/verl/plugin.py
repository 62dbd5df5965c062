"""What veRL loads in each of its processes: a platform for CPUs, and our rollout servers."""

import os
import warnings
from importlib import import_module

from verl.plugin.platform.platform_manager import set_platform
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplicaRegistry

from posttrain.train.verl.cpu import CpuPlatform

warnings.filterwarnings("ignore", r"\w+ engine is not available")
if "VERL_PLATFORM" not in os.environ:
    set_platform(CpuPlatform())

for engine in ("transformers", "vllm"):
    module = f"posttrain.train.verl.{engine}"
    RolloutReplicaRegistry.register(engine, lambda module=module: import_module(module).Replica)
    # veRL has no call that registers the learner's end of a rollout engine.
    base._ROLLOUT_REGISTRY[engine, "async"] = f"{module}.Adapter"
