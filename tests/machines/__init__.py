"""Compilers, drivers and releases that other machines have. `make test-machines` installs and tests them."""
