"""Libraries that are built on PyTorch, from their own packages, under `autodiff run`."""

import pytest

from tests.autodiff.compat import running
from tests.machines.apart import installed
from tests.processes import finish, start


@pytest.fixture
def run(tmp_path):
    return lambda script, **options: running.run(tmp_path, script, libraries=[installed("libraries")], **options)


def test_torchvisions_datasets_transforms_and_pictures(run):
    run("""
        import pathlib, numpy as np, torch
        from PIL import Image
        from torchvision import datasets, ops, transforms, tv_tensors, utils
        from torchvision.transforms import v2

        pixels = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
        for name in "ab":
            pathlib.Path("data", name).mkdir(parents=True)
            Image.fromarray(pixels).save(f"data/{name}/0.png")
        for T, to_tensor in [
            (transforms, [transforms.ToTensor()]), (v2, [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
        ]:
            plain = T.Compose([*to_tensor, T.CenterCrop(16), T.Normalize([0.5] * 3, [0.25] * 3)])
            expected = (pixels[2:18, 4:20].transpose(2, 0, 1) / 255 - 0.5) / 0.25
            np.testing.assert_allclose(plain(Image.fromarray(pixels)), expected, atol=1e-6)
            random = [
                T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.RandomRotation(20), T.GaussianBlur(3),
                T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.RandomAffine(10, (0.1, 0.1)), T.RandomCrop(16, padding=2),
                T.RandomPerspective(p=1), T.RandomErasing(p=1),
            ]
            data = datasets.ImageFolder("data", T.Compose([T.RandAugment(), *to_tensor, *random]))
            images, labels = next(iter(torch.utils.data.DataLoader(data, 2, num_workers=1)))
            assert images.shape == (2, 3, 16, 16) and labels.tolist() == [0, 1] and 0 < images.mean() < 1
        utils.save_image(images, "grid.png")
        assert Image.open("grid.png").size == (38, 20)

        boxes = tv_tensors.BoundingBoxes([[1, 2, 5, 6]], format="XYXY", canvas_size=(20, 24))
        image, flipped = v2.RandomHorizontalFlip(1)(v2.ToImage()(pixels), boxes)
        assert type(image) is tv_tensors.Image and flipped.tolist() == [[19, 2, 23, 6]]
        with raises(RuntimeError):
            ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
    """)


@pytest.mark.parametrize(
    "model",
    [
        "torchvision.models.resnet18(num_classes=3)",
        "torchvision.models.mobilenet_v3_small(num_classes=3, dropout=0)",
        "timm.create_model('resnet10t', num_classes=3)",
        "timm.create_model('vit_tiny_patch16_224', num_classes=3, img_size=32, depth=2)",
    ],
)
def test_a_librarys_model_learns(run, model):
    run(f"""
        import torch, {model.partition(".")[0]}
        torch.manual_seed(0)
        model, x, y, losses = {model}, torch.randn(6, 3, 32, 32), torch.arange(6) % 3, []
        optimizer = torch.optim.Adam(model.parameters(), 3e-4)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < 0.9 * losses[0], losses
    """)


EINOPS = """
import numpy as np, einops
x = T.arange(24.0).reshape(2, 3, 4)
for function in [
    lambda x: einops.rearrange(x, "a b (c d) -> (d a) b c", d=2),
    lambda x: einops.reduce(x, "a b c -> b", "max") + einops.reduce(x / 9, "a b c -> b", "prod"),
    lambda x: einops.repeat(x, "a b c -> a (n b) c m", n=2, m=3),
    lambda x: einops.einsum(x, x, "a b c, a d c -> b d"),
    lambda x: einops.pack([x, x[:, 0]], "a * c")[0],
]:
    np.testing.assert_allclose(function(x).numpy(), function(x.numpy()), rtol=1e-5)
"""


def test_einops(run):
    layer = "from einops.layers.torch import Rearrange; assert Rearrange('a b c -> c (a b)')(x).shape == (4, 6)"
    run(f"import torch as T\n{EINOPS}{layer}")


@pytest.mark.parametrize("imports", ["import autodiff as T, einops", "import einops, autodiff as T"])
def test_einops_without_the_alias(imports):
    finish(start(f"{imports}\n{EINOPS}", PYTHONPATH=installed("libraries")))


def test_torchdiffeq(run, device):
    script = """
        import math, torch, torchdiffeq

        class Decay(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.rate = torch.nn.Parameter(torch.tensor(0.5))
            def forward(self, t, y):
                return -self.rate * y

        for solve in (torchdiffeq.odeint, torchdiffeq.odeint_adjoint):
            model = Decay().cuda()
            end = solve(model, torch.ones(1).cuda(), torch.tensor([0.0, 2.0]).cuda(), rtol=1e-5)[-1]
            end.backward()
            assert abs(end.item() - math.exp(-1)) < 1e-4 and abs(model.rate.grad.item() + 2 * math.exp(-1)) < 1e-3
    """
    run(script, device=device)
