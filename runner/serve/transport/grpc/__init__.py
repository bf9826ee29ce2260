"""The gRPC server, and the dispatch of its calls to the APIs."""
