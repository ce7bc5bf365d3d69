"""What a function can reach, whether that can be guarded, and the check before each replay."""
