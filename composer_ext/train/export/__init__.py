"""A checkpoint, or the model in training, becomes a folder that plain transformers loads."""
