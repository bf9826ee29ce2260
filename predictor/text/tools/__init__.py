"""Tools in a chat. Each form of call has a file, and `support.py` lists them."""
