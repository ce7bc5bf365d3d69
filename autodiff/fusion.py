"""The providers that decide what shares a kernel."""

from dispatch.fusion.providers import Provider, providers, register, remove

__all__ = ["Provider", "providers", "register", "remove"]
