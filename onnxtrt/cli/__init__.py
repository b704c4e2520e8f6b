"""The command line. Its modules import the heavy libraries only after the flags are read, so `--help` is quick."""
