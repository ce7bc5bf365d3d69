"""A Fourier neural operator. It learns where Burgers' equation takes a periodic wave, and then works on a finer grid.

u_t + u u_x = 0.1 u_xx, from t = 0 to t = 1

python examples/fourier_operator.py --steps 1000
"""

import argparse

import autodiff as ad
from autodiff import fft, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
args = parser.parse_args()

ad.manual_seed(0)
device = ad.best_device()
WIDTH, MODES, VISCOSITY = 16, 12, 0.1


def waves(count, points):
    """Random smooth waves, and what becomes of them. Cole and Hopf's substitution makes that the heat equation."""
    k = ad.arange(points // 2 + 1, device=device)
    potential = 0.2 * ad.randn(count, len(k), dtype=ad.cfloat, device=device) / (1 + k**3) * points
    heat = fft.rfft((-fft.irfft(potential) / (2 * VISCOSITY)).exp()) * (-VISCOSITY * k**2).exp()
    return fft.irfft(1j * k * potential), -2 * VISCOSITY * fft.irfft(1j * k * heat) / fft.irfft(heat)


class FourierLayer(nn.Module):
    """Mixes the channels of each low frequency with its own complex matrix, beside a plain linear layer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ad.randn(MODES, WIDTH, WIDTH, dtype=ad.cfloat) / WIDTH)
        self.local = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        mixed = ad.einsum("bki,kio->bko", fft.rfft(x, dim=1)[:, :MODES], self.weight)
        return nn.functional.gelu(fft.irfft(mixed, x.shape[1], dim=1) + self.local(x))


model = nn.Sequential(nn.Linear(1, WIDTH), FourierLayer(), FourierLayer(), nn.Linear(WIDTH, 1)).to(device)
optimizer = ad.optim.Adam(model.parameters(), lr=1e-2)
schedule = ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)


def error(start, end):
    return (model(start[..., None])[..., 0] - end).norm() / end.norm()


@ad.compile
def step():
    loss = error(*waves(32, 64))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for i in range(args.steps):
    loss = step()
    schedule.step()
    if i % 200 == 0 or i == args.steps - 1:
        print(f"step {i}: loss {loss.item():.4f}")

with ad.no_grad():
    print(f"relative error on a grid four times as fine: {error(*waves(100, 256)).item():.4f}")
