"""The environment check: facts about a machine, and rules that judge a run against them."""
