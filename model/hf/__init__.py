"""Any causal language model of transformers, behind the backbone seam."""
