"""What runs the casts and the GEMMs. A backend changes speed, never the recipe."""
