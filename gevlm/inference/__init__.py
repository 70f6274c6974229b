"""Running a trained model of any architecture: the `Grounder`, query files and floor plan images."""
