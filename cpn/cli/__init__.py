"""The `cpn` command, with one module for each subcommand."""
