"""The one kernel generator. `loops` is for CPUs and `grid` for GPUs; each writes any of the three dialects."""
