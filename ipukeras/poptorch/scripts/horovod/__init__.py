"""This stands in for Horovod, in programs that import it although they run as one process."""
