"""The log-probability of each answer, from packed pairs or from plain rows."""
