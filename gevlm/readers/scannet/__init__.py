"""Readers for ScanNet's metadata, meshes and frames."""
