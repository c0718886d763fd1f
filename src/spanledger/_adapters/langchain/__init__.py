"""LangChain and LangGraph. Methods are wrapped, as a callback can neither make a span current nor refuse a call."""
