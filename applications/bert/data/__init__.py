"""Reads texts, questions and corpora, and makes rows of tokens from them."""
