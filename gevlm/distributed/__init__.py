"""Ray sessions, resource acquisition, actor pools and process groups."""
