"""A physics-informed network. It solves Poisson's equation on a square from the equation alone, with no data.

u_xx + u_yy = -2 pi^2 sin(pi x) sin(pi y), with u = 0 on the edge of the unit square

python examples/pinn.py --steps 3000
"""

import argparse

import autodiff as ad
from autodiff import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
args = parser.parse_args()

ad.manual_seed(0)
device = ad.best_device()
net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = ad.optim.Adam(net.parameters(), lr=1e-2)
schedule = ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)


def u(points):
    """The factor is zero on the edge, so the boundary condition holds whatever the network says."""
    x, y = points.unbind(1)
    return 16 * x * (1 - x) * y * (1 - y) * net(2 * points - 1)[:, 0]


def exact(points):
    x, y = points.unbind(1)
    return ad.sin(ad.pi * x) * ad.sin(ad.pi * y)


def gradient(values, points):
    return ad.autograd.grad(values.sum(), points, create_graph=True)[0]


@ad.compile
def step():
    points = ad.rand(512, 2, device=device).requires_grad_()
    slope = gradient(u(points), points)
    laplacian = gradient(slope[:, 0], points)[:, 0] + gradient(slope[:, 1], points)[:, 1]
    loss = nn.functional.mse_loss(laplacian, -2 * ad.pi**2 * exact(points.detach()))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for i in range(args.steps):
    loss = step()
    schedule.step()
    if i % 500 == 0 or i == args.steps - 1:
        print(f"step {i}: loss {loss.item():.6f}")

with ad.no_grad():
    points = ad.rand(10_000, 2, device=device)
    print(f"largest error against the exact solution: {(u(points) - exact(points)).abs().max().item():.5f}")
