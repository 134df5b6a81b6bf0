"""What the adapters for pydantic-ai and LangChain share."""
