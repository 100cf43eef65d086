"""Language models: our MPT and Hugging Face's, with a loss that never holds all the logits."""
