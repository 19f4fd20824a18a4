"""When should a queue pay for faster service? Discounted and average reward side by side."""

import octl

ARRIVAL, ROOM = 0.3, 50
SERVICE = {"slow": (0.25, 0), "fast": (0.5, 12)}  # The chance of a departure, and the price.


def outcomes(waiting, speed):
    departure, price = SERVICE[speed]
    reward = -waiting - price
    yield ARRIVAL, min(waiting + 1, ROOM), reward
    yield departure, max(waiting - 1, 0), reward
    yield 1 - ARRIVAL - departure, waiting, reward


queue = octl.MDP.from_function(outcomes, ROOM + 1, list(SERVICE), discount=1, initial=0)
for discount in 0.98, 0.99, 0.999:
    plan = octl.solve(queue.replace(discount=discount))
    print(f"γ = {discount}: fast from {plan.actions.argmax()} waiting")
plan = octl.solve(queue, octl.mdp.AverageReward())
print(f"In the long run: fast from {plan.actions.argmax()} waiting, at {-plan.gain:.4f} a step")
