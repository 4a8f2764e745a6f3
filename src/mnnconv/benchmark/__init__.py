"""Time a model: loading, latency and the profile of its layers."""
