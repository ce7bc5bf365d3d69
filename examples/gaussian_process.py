"""Gaussian process regression. It fits a kernel's settings by their marginal likelihood, and then predicts.

python examples/gaussian_process.py --steps 200
"""

import argparse

import autodiff as ad
from autodiff import linalg, nn
from autodiff.distributions import MultivariateNormal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()


def truth(x):
    return ad.sin(3 * x) + x / 2


ad.manual_seed(0)
device = ad.best_device()
x = 6 * ad.rand(100, device=device) - 3
y = truth(x) + 0.2 * ad.randn_like(x)

log_settings = nn.Parameter(ad.zeros(3, device=device))  # the length scale, the signal's size and the noise's
optimizer = ad.optim.Adam([log_settings], lr=0.05)


def kernel(a, b):
    length, signal, _ = log_settings.exp()
    return signal**2 * ad.exp(-(((a[:, None] - b) / length) ** 2) / 2)


def covariance():
    return kernel(x, x) + (2 * log_settings[2]).exp() * ad.eye(len(x), device=device)


@ad.compile
def step():
    loss = -MultivariateNormal(ad.zeros_like(y), covariance()).log_prob(y) / len(y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for i in range(args.steps):
    loss = step()
    if i % 50 == 0 or i == args.steps - 1:
        print(f"step {i}: loss {loss.item():.4f}")

with ad.no_grad():
    points = ad.linspace(-3, 3, 200, device=device)
    factor = linalg.cholesky(covariance())
    whitened = linalg.solve_triangular(factor, kernel(x, points), upper=False)
    mean = (kernel(points, x) @ ad.cholesky_solve(y[:, None], factor))[:, 0]
    spread = (kernel(points, points).diagonal() - whitened.square().sum(0)).sqrt()
    error = (mean - truth(points)).abs()
    print("length {:.2f}, signal {:.2f}, noise {:.2f}".format(*log_settings.exp().tolist()))
    print(
        f"mean error {error.mean().item():.3f}; within two deviations: {(error < 2 * spread).float().mean().item():.2f}"
    )
