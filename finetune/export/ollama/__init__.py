"""The Modelfile that makes Ollama serve a GGUF file as it was trained."""
