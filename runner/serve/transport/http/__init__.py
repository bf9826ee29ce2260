"""The HTTP/1.1 server, and the dispatch of its requests to the APIs."""
