"""From files to models, tokenizers and drafters."""
