"""The public import of `Server`, in the module where every job has its entry point."""

from runner.serve.server import Server

__all__ = ["Server"]
