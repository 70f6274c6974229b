"""Uni3D point cloud features."""
