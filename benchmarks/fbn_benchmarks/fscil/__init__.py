"""Few-shot class-incremental learning, measured through the deployed runtime."""
