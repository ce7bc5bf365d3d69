"""A folder for `sys.path`, so that a new process that imports torch gets the alias too."""
