"""Model architectures, their shared components, and the model directory format. Imports neither Ray nor DeepSpeed."""
