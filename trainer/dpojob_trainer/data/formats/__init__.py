"""From a row to a prompt and its completions, for each dataset format."""
