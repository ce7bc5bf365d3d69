"""A variational autoencoder. It learns handwritten digits of 8 by 8 pixels, then draws new ones as text.

python examples/vae.py --steps 4000
"""

import argparse

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn
from autodiff.datasets import digits

PIXELS, HIDDEN, LATENT, BATCH = 64, 128, 8, 128


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, PIXELS))

    def forward(self, x):
        """The loss for each image: the cost of rebuilding it, and of its code's distance from the prior."""
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + ad.randn_like(mean) * (0.5 * log_variance).exp()
        rebuilding = F.binary_cross_entropy_with_logits(self.decoder(code), x, reduction="none").sum(1)
        divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(1)
        return rebuilding + divergence


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4000)
args = parser.parse_args()

ad.manual_seed(0)
device = ad.best_device()
images = ad.tensor(digits().train.images, dtype=ad.float32, device=device).flatten(1)
images = (images > images.max() / 2).float()
model = VAE().to(device)
optimizer = ad.optim.Adam(model.parameters(), lr=2e-3)


@ad.compile
def step():
    loss = model(images[ad.randint(len(images), (BATCH,), device=device)]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for i in range(args.steps):
    loss = step()
    if i % 500 == 0 or i == args.steps - 1:
        print(f"step {i}: loss {loss.item():.3f}")

with ad.no_grad():
    drawn = model.decoder(ad.randn(6, LATENT, device=device)).sigmoid().reshape(6, 8, 8)
for row in drawn.transpose(0, 1).tolist():
    print("  ".join("".join(" .:*#"[round(4 * pixel)] * 2 for pixel in digit) for digit in row))
