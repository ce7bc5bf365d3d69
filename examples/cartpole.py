"""Many agents learn to balance a pole at once, each with its own learning rate and its own carts.

The cart and pole are written in tensors, so a whole update (roll-out, returns, gradients and optimizer) is one
compiled step that never leaves the device. The method is REINFORCE, with the mean over an agent's carts as baseline.

python examples/cartpole.py --agents 16 --steps 150
"""

import argparse
import math

import autodiff as ad
from autodiff import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--agents", type=int, default=16)
parser.add_argument("--carts", type=int, default=16, help="episodes for each agent and update")
parser.add_argument("--horizon", type=int, default=200, help="the longest episode")
parser.add_argument("--steps", type=int, default=150)
args = parser.parse_args()

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK, TILT = 2.4, math.radians(12)  # beyond either, an episode is over

ad.manual_seed(0)
device = ad.best_device()
policies = [nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(args.agents)]
agents = nn.Ensemble(policies, in_dims=-3).to(device)  # states are (..., agents, carts, 4)
rates = ad.logspace(-2.5, -1.2, args.agents)
optimizer = ad.optim.Adam(agents.parameters(), lr=rates.tolist())


def moved(state, pushes_right):
    """One Euler step of the equations of motion."""
    _, speed, angle, spin = state.unbind(-1)
    sin, cos, mass = angle.sin(), angle.cos(), CART_MASS + POLE_MASS
    push = (ad.where(pushes_right, FORCE, -FORCE) + POLE_MASS * HALF_POLE * spin**2 * sin) / mass
    turning = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / mass))
    acceleration = push - POLE_MASS * HALF_POLE * turning * cos / mass
    return state + SECONDS * ad.stack([speed, acceleration, spin, turning], -1)


def act(carry, _):
    """A cart whose pole has fallen stays where it is, so that every episode has the same shape."""
    state, is_up = carry
    chance = agents(state).squeeze(-1).sigmoid()
    pushes_right = ad.rand_like(chance) < chance
    after = ad.where(is_up[..., None], moved(state, pushes_right), state)
    stays_up = is_up & (after[..., 0].abs() < TRACK) & (after[..., 2].abs() < TILT)
    return (after, stays_up), (state, pushes_right.float(), is_up.float())


@ad.compile
def step():
    """Gives each agent's mean episode length."""
    start = ad.rand(args.agents, args.carts, 4, device=device) * 0.1 - 0.05
    with ad.no_grad():
        is_up = ad.ones(args.agents, args.carts, dtype=ad.bool, device=device)
        _, history = ad.func.scan(act, (start, is_up), length=args.horizon)
    states, actions, rewards = history  # each is (time, agents, carts, ...)
    returns = rewards.flip(0).cumsum(0).flip(0)
    advantages = (returns - returns.mean(2, keepdim=True)) * rewards
    logits = agents(states).squeeze(-1).transpose(0, 1)
    surprise = nn.functional.binary_cross_entropy_with_logits(logits, actions, reduction="none")
    optimizer.zero_grad()
    (surprise * advantages).mean((0, 2)).sum().backward()
    optimizer.step()
    return returns[0].mean(1)


for i in range(args.steps):
    lengths = step()
    if i % 25 == 0 or i == args.steps - 1:
        print(f"step {i}: mean episode {lengths.mean().item():.1f}, best agent {lengths.max().item():.1f}")

print(step.explain())
for rate, length in zip(rates.tolist(), lengths.tolist()):
    print(f"rate {rate:.4f}  {'#' * round(40 * length / args.horizon):40} {length:.0f}")
