"""Every private or version-dependent name of torch, Composer, TE, torchao and transformers."""
