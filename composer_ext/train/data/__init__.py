"""Text, JSONL and MDS shards as batches of tokens, in an order that does not depend on the number of ranks."""
