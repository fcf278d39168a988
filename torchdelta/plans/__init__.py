"""Stored sharding plans, each under the hash of the planner's inputs."""

from torchdelta.plans.store import PlanStore

__all__ = ["PlanStore"]
