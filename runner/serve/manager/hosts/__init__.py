"""A host keeps all loaded versions of one model on a device. There is one for each kind of model."""
