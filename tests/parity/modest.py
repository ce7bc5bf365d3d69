"""Importing this registers the device `modest`, for a script that reproduces a failure there."""

import autodiff as ad
from tests.parity.plugins import ModestBackend

ad.register_backend("modest", ModestBackend)
