"""The one kernel IR: scalar expressions over loop variables, and the kernels that store them."""
