"""Horovod, for programs that import it although they run as one process."""
