"""This folder goes on the path of a script's child processes, so that they import our aliases."""
