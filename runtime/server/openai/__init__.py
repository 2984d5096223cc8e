"""OpenAI's completions and chat protocols, with vLLM's additions."""
