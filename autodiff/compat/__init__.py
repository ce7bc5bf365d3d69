"""What exists only so that programs and libraries written for PyTorch find their names. The core never imports it."""
