"""The command-line interface: one module per command. Each imports torch and Ray only when the command runs."""
