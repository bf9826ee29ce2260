"""A host keeps the loaded versions of one model on a device. Each kind of model has its own."""
