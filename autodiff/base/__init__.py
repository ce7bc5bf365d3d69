"""What the rest of `autodiff` builds on. Nothing here knows of gradients, or imports the tensor class."""
