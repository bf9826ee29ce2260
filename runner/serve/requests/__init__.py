"""The way from a parsed request to its answer, which is the same for every protocol."""
