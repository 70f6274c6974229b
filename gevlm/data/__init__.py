"""The core data types: scenes, examples, queries and answers."""
