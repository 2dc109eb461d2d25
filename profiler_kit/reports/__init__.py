"""Show results. What to say is decided once, as a document; each format only draws it."""
