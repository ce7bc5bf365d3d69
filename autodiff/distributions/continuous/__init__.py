"""Families of continuous distributions."""
