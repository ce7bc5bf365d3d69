"""The shipped digits, and Fashion-MNIST's download from a server that the test runs on the loopback address."""

import functools
import gzip
import hashlib
import http.server
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from autodiff import datasets
from autodiff.datasets import named
from tests.autodiff.datasets.files import write_folder


def test_digits():
    train, test = digits = datasets.digits()
    assert (train.images.shape, test.images.shape, digits.classes) == ((1437, 8, 8), (360, 8, 8), 10)
    assert train.images.dtype == np.uint8 and train.images.max() == 16
    assert test.labels[:2].tolist() == [0, 5] and train.labels[:5].tolist() == [1, 2, 3, 4, 6]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served, requests = tmp_path / "served", []
    write_folder(served, zipped=True)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            requests.append(self.path)

    checksums = {path.name: hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest() for path in served.iterdir()}
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as server:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(named, "FASHION_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(named, "FASHION_SHA256", checksums)
        monkeypatch.setattr(named, "FASHION_SYSTEM_FOLDER", tmp_path / "absent")
        monkeypatch.setattr(named.platformdirs, "user_cache_path", lambda name: tmp_path / name)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(served=served, requests=requests, cache=tmp_path / "autodiff/datasets/fashion-mnist")
        server.shutdown()


def test_the_systems_files_come_first(mirror, monkeypatch):
    monkeypatch.setattr(named, "FASHION_SYSTEM_FOLDER", mirror.served)
    assert len(datasets.fashion_mnist().train.labels) == 130
    assert mirror.requests == []


def test_each_file_is_fetched_once_and_again_if_damaged(mirror):
    assert len(datasets.fashion_mnist().train.labels) == 130
    (mirror.cache / "t10k-labels-idx1-ubyte.gz").write_bytes(b"\x1f\x8b")
    assert len(datasets.fashion_mnist().test.labels) == 30
    assert mirror.requests[4:] == ["/t10k-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda path: path.write_bytes(gzip.compress(b"other")), "wrong checksum"), (lambda path: path.unlink(), "404")],
)
def test_a_bad_download_leaves_no_file(mirror, damage, message):
    damage(mirror.served / "train-labels-idx1-ubyte.gz")
    with pytest.raises(datasets.DownloadError, match=message):
        datasets.fashion_mnist()
    assert {path.name for path in mirror.cache.iterdir()} <= set(named.FASHION_SHA256) - {"train-labels-idx1-ubyte.gz"}
