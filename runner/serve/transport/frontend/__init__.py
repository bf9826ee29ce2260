"""The front processes of --processes, which take network work off the main process."""
