"""What can be known to be wrong with a policy without running it. `policies.lint` gathers the checks."""
