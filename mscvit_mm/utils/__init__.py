"""General-purpose helpers: errors, files, console output, devices and configs."""
