"""File systems, tabular files and format versions."""
