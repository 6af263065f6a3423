"""The session state machines of both modes. They do no I/O and read no clock."""
