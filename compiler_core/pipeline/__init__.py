"""Cuts a traced step into stages. Nothing here starts a process."""
