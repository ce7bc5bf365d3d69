"""The forward half of autograd: grad modes, and the recording of each operation in the gradient graph.

`autodiff.functions` is written on top of this package. The backward half, `autodiff.autograd`, is written on top of
those functions, which is what gives higher derivatives.
"""
