"""What exists only so that programs and libraries written for PyTorch find their names. The core never imports it.

`autodiff run` starts Python with `path/` on its search path, where `import torch` finds a file that calls
`alias.install`. From then on each `torch.*` module is a `facade.Facade`. It takes a name from `overlays/` if PyTorch's
meaning differs from ours, else from the module of the same name in `autodiff`. Any other name that PyTorch has is a
placeholder from `unsupported.py`, which can be imported and raises when it is used.
"""
