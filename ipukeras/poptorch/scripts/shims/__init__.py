"""Put on the path of a script's child processes, where its modules are `poptorch` and `popart`."""
