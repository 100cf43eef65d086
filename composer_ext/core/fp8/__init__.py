"""FP8 backends, and the conversion of linear layers to them."""
