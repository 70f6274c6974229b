"""Readers of posed RGB-D recordings in layouts other than those of ScanNet."""
