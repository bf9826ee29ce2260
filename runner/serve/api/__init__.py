"""The three APIs: how each one's requests are parsed and its responses are encoded."""
