"""Learners that keep one estimate for each state and action."""
