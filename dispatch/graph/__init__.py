"""Graphs of primitives: how one is captured, and simplified."""

from dispatch.errors import CaptureError


class NotComposite(CaptureError):
    """This call cannot be one operation, so its parts are recorded one by one."""
