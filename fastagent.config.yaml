# Run fast-agent from this folder, once the README's first command has made .venv.
default_model: gemini # It reads GOOGLE_API_KEY.

# For --model generic.NAME. It reads GENERIC_API_KEY.
generic:
  base_url: https://api.together.xyz/v1 # For a local Ollama: http://localhost:11434/v1

mcp:
  servers:
    coffee-agent:
      command: .venv/bin/python
      args: ["-m", "coffee_agent", "serve"]
    triage-agent:
      command: .venv/bin/python
      args: ["-m", "triage_agent", "serve"]
    need-coffee:
      command: .venv/bin/python
      args: ["-m", "need_coffee", "serve"]
