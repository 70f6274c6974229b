"""Speed and memory, measured side by side with the authors' recipe. docs/results.md gives the method."""
