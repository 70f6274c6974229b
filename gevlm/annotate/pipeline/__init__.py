"""The annotation steps, and their execution on Ray Data."""
