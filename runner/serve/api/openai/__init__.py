"""OpenAI's API. Each route has a file, and `routes.py` lists them."""
