"""Statements, trajectories, policies, the simulator and the protocol that methods follow."""
