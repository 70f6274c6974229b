"""The output files of an annotation run."""
