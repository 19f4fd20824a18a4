"""HJB against Drake's fitted value iteration, on the same grids."""

DRAKE = ("drake==1.51.1",)
# The least cost of the swing-up from 40 states, by collocation.
COSTS = "PATH"
