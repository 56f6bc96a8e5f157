"""Chat with tools and reasoning, shared by `LLM.chat`, `ChatTask` and the server.

`prepare_chat` turns a conversation into a plain request, and a `ReplyParser` splits what comes
back into reasoning, content and tool calls.
"""
