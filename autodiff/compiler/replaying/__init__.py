"""Decides whether a captured call still holds, and runs its plan."""
