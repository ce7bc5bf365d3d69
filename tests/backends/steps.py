"""Functions that between them reach every template, at sizes that are not multiples of any tile."""

import autodiff as ad
import autodiff.nn.functional as F


def training(x, labels, kernel, weight):
    kernel, weight = kernel.detach().requires_grad_(), weight.detach().requires_grad_()
    features = F.max_pool2d(F.gelu(F.conv2d(x, kernel, padding=1)), 2)
    logits = F.layer_norm(features.flatten(1), [weight.shape[1]]) @ weight.T
    loss = F.cross_entropy(logits, labels)
    return loss.detach(), *ad.autograd.grad(loss, [kernel, weight])


def odds_and_ends(x, labels, kernel, weight):
    long = x.flatten()
    ordered = weight.sort(1).values.cumsum(1)
    counts = ad.zeros(11, device=x.device).index_add(0, labels, labels.float())
    return ordered, counts, long.half().sum(), long.argmax(), weight.T @ weight, (labels // 3) ** 2


def arguments(device="cpu"):
    generator = ad.Generator().manual_seed(1)
    x, kernel, weight = (ad.randn(s, generator=generator) for s in [(37, 3, 10, 14), (5, 3, 3, 3), (11, 175)])
    return [t.to(device) for t in (x, ad.arange(37) % 11, kernel / 5, weight / 13)]


STEPS = [training, odds_and_ends]
