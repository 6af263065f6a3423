"""The `arena` subcommands, with one module for each group of related commands."""
