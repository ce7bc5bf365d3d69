"""Lazy mode: operations are recorded, and each stretch between two reads of a value runs as a cached plan.

`trace` records and flushes. `trie` remembers the traces seen before, `policy` decides which are worth recording and
compiling, and a flush ends in `fused` or in `unfused`. `storages.pending` keeps other threads and libraries
consistent.
"""
