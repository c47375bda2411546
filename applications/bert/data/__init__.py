"""Texts, questions and corpora: reading them, and making rows of tokens."""
