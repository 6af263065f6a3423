"""Terminal output of the `arena` command: messages, tables and progress bars."""
