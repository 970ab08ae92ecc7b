"""The page: `web` serves it, and `render --svg` prints its picture of the graph."""
