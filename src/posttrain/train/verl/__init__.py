"""GRPO on veRL: its Ray workers, rollout servers and weight sync, around our learner."""
