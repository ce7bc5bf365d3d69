"""Storages that are more than a buffer: those that wait for a flush, are lent out, or show one memory as two dtypes."""
