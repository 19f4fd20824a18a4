"""Learners that approximate a value function or a policy."""
