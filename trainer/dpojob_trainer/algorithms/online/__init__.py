"""Online training: the policy generates two completions for each prompt, and a judge picks one."""
