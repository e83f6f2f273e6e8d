"""Where a step's batch comes from: the data (offline), or the policy and a judge (online)."""
