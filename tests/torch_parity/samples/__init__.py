"""The samples that PyTorch tests its own operators, modules and optimizers on, run in both libraries."""
