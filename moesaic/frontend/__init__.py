"""Text in and text out, for the API and `LLM` alike: tokenizer, chat templates, output parsers and grammars."""
