"""Access to a scene's sensor data: posed RGB-D frames and points."""
