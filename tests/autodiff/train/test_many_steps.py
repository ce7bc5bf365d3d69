"""A long run takes many steps in a call, and ends with the bits and the checkpoints of one that does not."""

import pytest

import autodiff as ad
from autodiff import nn
from autodiff.base import trees
from autodiff.cli import main
from autodiff.compiler.unrolling import Unrolled
from autodiff.testing import assert_close
from autodiff.train import loop
from autodiff.train.checkpoints import Folder
from autodiff.utils.data import DataLoader, TensorDataset


def compare(monkeypatch, run):
    saves, groups, run_group = {0: [], 10**9: []}, [], Unrolled._run_group

    def noted_group(self, *args):
        results = run_group(self, *args)
        groups.append(self.group._latest[0])
        return results

    def noted_save(self, state, history):
        kept = [state[name] for name in ("model", "totals", "step")], state["optimizer"]["state"], history["loss"]
        saves[loop._LONG_RUN].append(trees.mapped(lambda x: x.clone() if ad.is_tensor(x) else x, kept))

    monkeypatch.setattr(Unrolled, "_run_group", noted_group)
    monkeypatch.setattr(Folder, "save", noted_save)
    for threshold in saves:
        monkeypatch.setattr(loop, "_LONG_RUN", threshold)
        run()
    assert saves[0] and groups and set(groups) == {"replayed"}
    assert_close(*saves.values(), rtol=0, atol=0)


@pytest.mark.parametrize("members", [0, 2])
def test_fit(members, monkeypatch, tmp_path):
    def run():
        ad.manual_seed(0)
        made = [nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3)) for _ in range(2)]
        model = nn.Ensemble(made) if members else made[0]
        optimizer = ad.optim.AdamW(model.parameters(), 0.01)
        loader = DataLoader(TensorDataset(ad.randn(203, 6), ad.randint(3, (203,))), 4, shuffle=True)
        options = {"scheduler": ad.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "schedule_every": "step"}
        options |= {"out": tmp_path, "checkpoint_every": 23, "max_grad_norm": 0.5, "epochs": 2}
        ad.train.fit(model, nn.functional.cross_entropy, optimizer, loader, **options)

    compare(monkeypatch, run)


def test_the_command(monkeypatch, tmp_path):
    compare(
        monkeypatch,
        lambda: main(["train", "--model", "mlp", "--epochs", "2", "--device", "cpu", "--out", str(tmp_path)]),
    )
