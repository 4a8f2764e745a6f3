"""`tokenizer.mtok`, the tokenizer file of stock's engine."""
