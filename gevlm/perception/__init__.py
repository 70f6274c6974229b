"""Perception models: 3D instances from RGB-D frames, and Uni3D features from point clouds."""
