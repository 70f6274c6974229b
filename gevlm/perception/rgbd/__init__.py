"""3D instances from posed RGB-D frames."""
