"""file -> records -> conversation -> tokens and targets -> packs."""
