"""Checking an exported folder against its source, in our runtime and in stock's engine."""
