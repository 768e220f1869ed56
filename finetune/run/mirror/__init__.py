"""A run folder's copy in a store, such as S3."""
