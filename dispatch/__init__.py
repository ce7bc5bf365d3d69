"""The dispatcher: tensors, primitives, the backend interface, capture and plans. It imports no backend."""
