"""Complex tensors. Each holds one real tensor, its `pairs`, whose last dimension has the real and imaginary parts.

Their operations are compositions of real ones, so no kernel or backend knows of them. Code that reaches for a complex
tensor's memory gets a `ComplexError`. The few places that every operation passes catch it and call `complex_form`,
which costs a real program nothing.

`autodiff.complex` itself is the function of that name, so import from this package with `from`.
"""
