"""An inference engine for DeepSeek-style mixture-of-experts models."""
