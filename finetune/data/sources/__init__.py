"""Where data comes from: local files, URLs, the hub and memory."""
