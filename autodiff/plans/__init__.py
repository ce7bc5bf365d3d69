"""Plans outside the process that made them: saved, loaded and drawn."""

from autodiff.plans.loaded import LoadedPlan, load_plan

__all__ = ["LoadedPlan", "load_plan"]
