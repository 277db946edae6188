"""Each page is a function from a visit to a template and what fills it."""
