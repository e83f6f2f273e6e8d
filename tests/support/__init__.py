"""What several tests share: models, harnesses, oracles and servers. No test imports another test."""
