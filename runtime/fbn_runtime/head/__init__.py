"""From embeddings to labels: whitening, prototypes, the unknown rule and their fitting. It runs no network."""
