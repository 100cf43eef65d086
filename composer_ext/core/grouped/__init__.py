"""Run all of a layer's experts at once, through grouped matmuls on the model's own parameters."""
