"""One buffer seen in several dtypes.

A storage has one dtype, and traces and plans assume that distinct storages never alias. So each further dtype gets a
storage of its own on the same buffer, and all are marked as lent, as if another library shared their memory.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakValueDictionary

from dispatch.dtypes import DType
from dispatch.layout import layout_of
from dispatch.storages.pending import Loan, lock
from dispatch.tensor import Storage

_families: WeakKeyDictionary[Storage, WeakValueDictionary[DType, Storage]] = WeakKeyDictionary()
_loans: WeakKeyDictionary[Storage, Loan] = WeakKeyDictionary()  # each lasts as long as the storage that borrows


def retyped(storage: Storage, dtype: DType) -> Storage:
    """The storage that shows this one's bytes as `dtype`."""
    with lock:
        family = _families.setdefault(storage, WeakValueDictionary({storage.layout.dtype: storage}))
        if (twin := family.get(dtype)) is None:
            loan, nbytes = Loan(storage), max(x.layout.nbytes for x in family.values())
            twin = Storage(storage.buffer, layout_of((nbytes // dtype.itemsize,), dtype, storage.layout.device), 1)
            twin.refusal = storage.refusal
            family[dtype], _families[twin], _loans[twin] = twin, family, loan
        return twin


def sharing(storage: Storage) -> list[Storage]:
    """Every storage on this one's buffer, itself included."""
    return list(_families[storage].values()) if storage in _families else [storage]
