"""Object labels, their synonyms and their mentions in text."""
