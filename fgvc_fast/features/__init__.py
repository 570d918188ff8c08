"""The one loop that runs a network over photos without gradients, and the store of what it computed."""
