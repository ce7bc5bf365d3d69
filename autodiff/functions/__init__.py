"""Functions of tensors, composed from the primitives. Most are also methods of `Tensor`."""
