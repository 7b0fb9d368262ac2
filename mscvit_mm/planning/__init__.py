"""Resolution of a config and run options into a complete plan. Nothing here reads a file."""
