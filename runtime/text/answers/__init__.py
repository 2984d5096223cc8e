"""What a chat model writes beside plain text, thoughts and tool calls: their formats, reader and grammar."""
