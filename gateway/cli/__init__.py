"""The command line, with a module for each command. Each imports what is heavy inside its function, for a quick start."""
