"""Generators of rooms, descriptions, questions and detector noise."""
