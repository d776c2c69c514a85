"""A sealed, transactional map from keys to bytes. It knows nothing of features."""
