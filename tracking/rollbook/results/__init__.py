"""Reading runs from the store, and passing them to the analysis. Nothing here writes."""
