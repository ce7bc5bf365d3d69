"""Plans outside the process that made them: saved and loaded."""

from autodiff.plans.loaded import LoadedPlan, load_plan

__all__ = ["LoadedPlan", "load_plan"]
