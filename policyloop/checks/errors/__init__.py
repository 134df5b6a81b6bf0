"""The evidence that `classify` weighs. No library whose errors are read here is imported."""
