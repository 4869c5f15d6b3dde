"""Device state and the step function."""
