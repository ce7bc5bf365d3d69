"""The oldest NumPy that `setup.cfg` allows is enough."""

from tests.machines.apart import installed
from tests.processes import ROOT, finish, start

FILES = ["tests/autodiff/saving/test_sharing.py", "tests/autodiff/functions/test_conversion.py"]


def test_exchange_and_conversion_pass_with_the_oldest_numpy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed("numpy")))
    code = f"import numpy, pytest; print(numpy.__version__); raise SystemExit(pytest.main({FILES}))"
    version = finish(start(code, AUTODIFF_TEST_DEVICES="cpu"))[0].split()[0]
    assert f"numpy>={version}\n" in (ROOT / "setup.cfg").read_text()
