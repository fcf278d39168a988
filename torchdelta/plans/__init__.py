"""Stored sharding plans, each under the hash of the planner's inputs."""
