"""Found by `import torch` under `autodiff run`. It replaces itself in `sys.modules` with the alias."""

import importlib
import importlib.util
import os
import sys

if __name__ == "torch":
    if importlib.util.find_spec("autodiff") is None:  # the command was run from a checkout
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    from autodiff.compat import alias

    del sys.modules["torch"]
    alias.install()
