"""A reader for each provider's way of writing turns, calls and tools."""
