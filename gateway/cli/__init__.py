"""The command line, with a module for each command. Each imports what is heavy late, for a quick start."""
