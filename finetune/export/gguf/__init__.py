"""GGUF files for llama.cpp. These modules need the optional gguf package."""
