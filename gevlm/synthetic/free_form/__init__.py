"""Descriptions in the style of human speakers, who give no camera pose and rely on context to be understood."""
