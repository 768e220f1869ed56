"""The mathematics. Nothing here knows a file format or a process group."""
