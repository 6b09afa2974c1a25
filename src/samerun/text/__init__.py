"""Text as training data: records, tokenising and the token cache; attention on packed rows, and the chunked loss."""
