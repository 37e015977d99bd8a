"""The contracts everything else is written against: sources, columns, plans, stages, errors."""
