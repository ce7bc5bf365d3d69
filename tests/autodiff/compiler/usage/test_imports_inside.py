"""Steps that import. Only an `import` statement that finds its module already loaded can be replayed."""

import importlib.util
import sys
import types

import pytest

import autodiff as ad
from tests.autodiff.compiler.twins import as_eager, repeat, settle

X = ad.tensor([-1.0, 2.0])


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, and forgets any that was loaded under its name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return tmp_path / f"{name}.py"

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@as_eager
def test_a_statement(compile, write):
    @compile
    def step(x):
        from my_settings import SCALE

        return x * SCALE

    write("my_settings", "SCALE = 2")
    yield from settle(step, X)
    sys.modules["my_settings"].SCALE = 3
    yield step(X)


@as_eager
def test_import_module(compile, write):
    write("my_settings", "SCALE = 2")
    step = compile(lambda x: x * importlib.import_module("my_settings").SCALE)
    yield from repeat(step, X)
    sys.modules["my_settings"].SCALE = 3
    yield step(X)


@as_eager
def test_a_loader(compile, write):
    @compile
    def step(x):
        spec = importlib.util.spec_from_file_location("my_settings", path)
        spec.loader.exec_module(settings := importlib.util.module_from_spec(spec))
        return x * settings.SCALE

    path = str(write("my_settings", "SCALE = 2"))
    yield from repeat(step, X)
    write("my_settings", "SCALE = 30")
    yield step(X)


@as_eager
def test_an_optional_import_that_fails_at_first(compile, write):
    @compile
    def step(x):
        try:
            from my_extra import SCALE
        except ImportError:
            return x * 1
        return x * SCALE

    for text in ("raise ImportError", "SCALE = 3"):
        write("my_extra", text)
        yield from repeat(step, X)


def test_asking_for_a_plan_leaves_its_imports(write):
    @ad.compile
    def step(x):
        import my_model
        import my_settings

        return my_model.forward(x) + my_settings.SCALE

    write("my_settings", "SCALE = 2")
    write("my_model", "from my_layers import forward")
    write("my_layers", "import my_settings\ndef forward(x): return x * my_settings.SCALE")
    step.plan(X)
    importlib.import_module("my_settings").SCALE = 5
    assert step(X).tolist() == [0, 15]


@as_eager
def test_a_module_whose_getattr_starts_no_frame(compile):
    module, settings = types.ModuleType("forwarding"), types.SimpleNamespace(scale=2)
    module.__getattr__ = vars(settings).get
    step = compile(lambda x: x * module.scale)
    yield from repeat(step, X)
    settings.scale = 5
    yield step(X)
